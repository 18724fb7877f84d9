"""A table of texts, for a terminal, a page, a spreadsheet or a paper. Its cells stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from agent_r1.errors import ConfigError, suggest

Rows = Sequence[Sequence[str]]
"""The header, and then the rows."""
LATEX = {char: f"\\{char}" for char in "&%$#_{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}"}
FORMULA = re.compile(r"\s*[=+@]|\s*-(?![\d.]*%?$)")


def _text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _markdown(rows: Rows) -> str:
    escaped = [[re.sub(r"[\\|*_`\[\]]|<(?! )", r"\\\g<0>", cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (escaped[0], ["---"] * len(rows[0]), *escaped[1:]))


def _csv(rows: Rows) -> str:
    quoted = [["'" * bool(FORMULA.match(cell)) + cell for cell in row] for row in rows]
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows(quoted)
    return file.getvalue().rstrip("\n")


def _latex(rows: Rows) -> str:
    header, *body = (" & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\" for row in rows)
    columns = "l" * len(rows[0])
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


FORMATS: dict[str, Callable[[Rows], str]] = {"text": _text, "markdown": _markdown, "csv": _csv, "latex": _latex}
SUFFIXES = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex"}


def written(kind: str, rows: Rows) -> str:
    if kind not in FORMATS:
        raise ConfigError(f"There is no table format '{kind}'. {suggest(kind, FORMATS)}")
    return FORMATS[kind]([[" ".join(cell.split()) for cell in row] for row in rows])
