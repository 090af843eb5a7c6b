"""What every family of methods shares."""
