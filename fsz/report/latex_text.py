"""Users' text as LaTeX that needs no package, and compiles in any font encoding."""

import unicodedata

from fsz.report.tables import TIE
from fsz.report.text_formats import one_line

_SYMBOLS = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    TIE: r"$^\dagger$",
}
_IN_EVERY_FONT = "ßæÆœŒøØłŁ–—…×°µ‘’“”"
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def escaped(text: str) -> str:
    characters = unicodedata.normalize("NFC", one_line(text))
    return "".join(map(_character, characters)).replace("--", "-{}-{}")


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii() or character in _IN_EVERY_FONT:
        return character
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.title() if character.isupper() else name.lower()}$"
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    # pdfLaTeX has no font for most of Unicode, so it shows such a character's code.
    code = f"{ord(character):04X}"
    return rf'\ifdefined\Umathchar\symbol{{"{code}}}\else\textless{{}}U+{code}\textgreater\fi{{}}'
