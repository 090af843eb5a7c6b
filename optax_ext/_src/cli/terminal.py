"""Keeps users' text from acting on a terminal."""


def printable(text: str) -> str:
    """Escapes the line breaks and terminal control codes that a cell may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
