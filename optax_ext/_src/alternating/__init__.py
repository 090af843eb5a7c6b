"""Methods that improve a part of the unknowns at a time."""
