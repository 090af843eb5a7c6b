"""What we rely on in other libraries that their docs do not promise."""
