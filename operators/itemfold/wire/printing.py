"""Users' text, for a terminal."""


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
