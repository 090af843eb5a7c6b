"""Step lengths."""
