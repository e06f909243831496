"""Where a long name may break: after a space or a separator, and never inside a word."""

import re

_LONGEST_UNBROKEN = 16


def pieces(text: str) -> list[str]:
    """They add up to the text. A line may end after each."""
    found = []
    for word in re.findall(r"\S+\s*|\s+", text):
        long = len(word) > _LONGEST_UNBROKEN
        found += re.split(r"(?<=[/=+])(?=\w)", word) if long else [word]
    return found


def wrapped(text: str, width: int) -> str:
    lines = [""]
    for piece in pieces(" ".join(text.split())):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)
