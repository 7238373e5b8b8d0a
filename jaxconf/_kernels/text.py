"""Laying out the text of printed results."""

import re

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        # LaTeX's default font has other signs in the places of these three.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as options of the line break before it.
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
    }
)


def aligned(cells: dict[str, list[str]]) -> list[str]:
    """The lines of a table, with its first column flush left and the others flush right."""
    columns = []
    for heading, texts in cells.items():
        width = max(len(text) for text in [heading, *texts])
        pad = str.rjust if columns else str.ljust
        columns.append([pad(text, width) for text in [heading, *texts]])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def latex_escaped(text: str) -> str:
    """LaTeX that prints `text` as it was typed."""
    escaped = text.translate(_LATEX_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would join into a dash
