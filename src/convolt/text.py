"""Show users' text as text."""


def printable(text: str) -> str:
    """Spell out control characters, which terminals and file formats would otherwise obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
