"""Format text and tables as LaTeX."""

import unicodedata
from collections.abc import Iterable, Sequence

_GREEK_MACROS = {
    letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_ESCAPE_TABLE = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "−": "$-$",
        **_GREEK_MACROS,
    }
)


def escape_text(text: str) -> str:
    """Escape `text` for LaTeX.

    A character that pdfLaTeX has no glyph for is a fatal error, so its code point is written.
    """
    characters = (
        character if _has_glyph(character) else f"(U+{ord(character):04X})"
        for character in " ".join(text.split())
    )
    return "".join(characters).translate(_ESCAPE_TABLE)


def format_row(cells: Iterable[str]) -> str:
    return " & ".join(map(escape_text, cells)) + r" \\"


def format_tabular(column_spec: str, lines: Sequence[str]) -> str:
    return "\n".join([rf"\begin{{tabular}}{{{column_spec}}}", *lines, r"\end{tabular}"])


def _has_glyph(character: str) -> bool:
    is_accented = "À" <= character <= "ÿ" and character not in "ÐÞðþ"
    return (
        " " <= character <= "~" or is_accented or character in "±−…" or character in _GREEK_MACROS
    )
