"""Users' text, for a terminal."""


def printable(text: str) -> str:
    """With control characters escaped, so that it cannot drive one."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
