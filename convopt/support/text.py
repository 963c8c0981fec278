"""Users' text, made safe to print."""


def printable(text: str) -> str:
    """A name from a model must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
