"""Online L1 methods, each written once as a `Rule`."""
