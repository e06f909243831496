"""Reads paths by a user's pattern, such as `{split}/{class}/images/*`."""

import re

from fsz.errors import InputError

_FIELDS = {
    "{class}": r"(?P<label>[^/]+)",
    "{coarse}": r"(?P<coarse>[^/]+)",
    "{split}": r"(?P<split>[^/]+)",
    "{photo}": r"(?P<photo>[^/]+)",
    "{number}": r"\d+",
    "**/": r"(?:[^/]+/)*",
    "**": r".*",
    "*": r"[^/]*",
}
_MOST_WILDCARDS = 12


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A pattern that ends at a folder's field takes all that lies below that folder."""
    text = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    if re.search(r"(^|/)\{\w+\}$", text):
        text += "/**"
    pieces = re.split(r"(\{[^{}/]*\}|\*\*/|\*\*|\*)", text)
    fields = pieces[1::2]
    named = [piece for piece in fields if "?P" in _FIELDS.get(piece, "")]
    if set(fields) - _FIELDS.keys() or "{class}" not in fields or len(set(named)) < len(named):
        raise InputError(
            f"dataset.pattern cannot be '{pattern}'. It needs {{class}}, and may hold {{coarse}}, "
            "{split} and {photo}, each once; {number}; * for any name; and ** for any folders."
        )
    if len(fields) > _MOST_WILDCARDS or sum(field.startswith("**") for field in fields) > 2:
        raise InputError(f"dataset.pattern may hold {_MOST_WILDCARDS} wildcards, and ** twice.")
    return re.compile("".join(_FIELDS.get(p) or re.escape(p) for p in pieces), re.IGNORECASE)
