"""Tables and paragraphs on standard output. Control characters are escaped, and no word is truncated."""

import os
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from functools import lru_cache

from mkgc.text import escape_control_characters

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"
COLUMN_SEPARATOR = "  "
OVERFLOW_INDENT = "    "


class Terminal:
    def __init__(self) -> None:
        is_tty, env = sys.stdout.isatty(), os.environ
        # As with kubectl, a pipe gets each row on one line, for grep and awk.
        self.width = shutil.get_terminal_size().columns if is_tty or env.get("COLUMNS") else sys.maxsize
        supports_color = env.get("FORCE_COLOR") or (is_tty and env.get("TERM") != "dumb")
        self._uses_color = bool(supports_color) and not env.get("NO_COLOR")

    def print_paragraph(self, text: str = "", style: str = "", *, indent: str = "") -> None:
        print(self._apply_style(_wrap_text(text, self.width, indent), style))

    def print_field(self, label: str, text: str, style: str = "") -> None:
        """Print `label` in `style`, then `text` with a hanging indent."""
        margin = len(label)
        print(self._apply_style(label, style) + _wrap_text(text, self.width, " " * margin)[margin:])

    def print_verbatim(self, text: str, style: str = "") -> None:
        """Print `text` without wrapping, so that a command can be pasted."""
        print(self._apply_style(escape_control_characters(text), style))

    def print_table(
        self,
        headings: Sequence[str],
        rows: Sequence[Sequence[str]],
        styles: Mapping[str, str] = {},
        *,
        show_headings: bool = True,
    ) -> None:
        """Cells that overflow are printed below their row. So is the last column, unless all its cells fit.

        `styles` maps the text of a first cell to its color. Hidden headings still set the minimum widths.
        """
        rows = [row if "".join(row).isprintable() else [*map(escape_control_characters, row)] for row in rows]
        widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
        has_overflow = sum(widths) + len(COLUMN_SEPARATOR) * (len(widths) - 1) > self.width
        if has_overflow:
            widths = self._compute_widths(headings, rows)
        lines = [self._apply_style(_join_cells(headings, widths), BOLD)] if show_headings else []
        for row in rows:
            if not (has_overflow or styles):
                lines.append(_join_cells(row, widths))
                continue
            inline_count = next((n for n, width in enumerate(widths) if len(row[n]) > width), len(widths))
            if inline_count:
                line = _join_cells(row[:inline_count], widths)
                lines.append(self._apply_style(row[0], styles.get(row[0], "")) + line[len(row[0]) :])
            for heading, cell in zip(headings[inline_count:-1], row[inline_count:-1], strict=True):
                if cell != "-":
                    lines.append(self._format_overflow(heading.lower(), cell))
            if inline_count < len(row) and row[-1]:
                lines.append(self._apply_style(_wrap_text(row[-1], self.width, OVERFLOW_INDENT), DIM))
        sys.stdout.write("\n".join([*lines, ""]))

    def _apply_style(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._uses_color and style else text

    def _compute_widths(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
        """Return the widths of the columns on a row's first line. A column stays if half of its cells fit."""
        widths: list[int] = []
        remaining_width = self.width
        for index, heading in enumerate(headings):
            fitting_rows = [row for row in rows if len(row[index]) <= remaining_width]
            required_count = len(rows) if index == len(headings) - 1 else len(rows) / 2
            if len(heading) > remaining_width or len(fitting_rows) < required_count:
                break
            rows = fitting_rows
            widths.append(max([len(heading), *(len(row[index]) for row in rows)]))
            remaining_width -= widths[-1] + len(COLUMN_SEPARATOR)
        return widths

    def _format_overflow(self, label: str, cell: str) -> str:
        line = f"{OVERFLOW_INDENT}{label}: {cell}"
        return line if len(line) <= self.width else f"{OVERFLOW_INDENT}{label}:\n{OVERFLOW_INDENT}{cell}"


def _join_cells(cells: Sequence[str], widths: Sequence[int]) -> str:
    return COLUMN_SEPARATOR.join(map(str.ljust, cells, widths, strict=False)).rstrip()


@lru_cache(maxsize=1024)
def _wrap_text(text: str, width: int, indent: str) -> str:
    return textwrap.fill(
        escape_control_characters(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
