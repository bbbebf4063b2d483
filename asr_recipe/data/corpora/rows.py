"""Users' text files as rows: lines of "key value", tables with a header, and JSON."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from asr_recipe.errors import UserError, require
from asr_recipe.files import read_text

BAD_LINE = "malformed line"
BLANK_LINE = "blank line"

SEPARATORS = "\t,;|"
TITLE_LINES = 50  # how far down the header may be

csv.field_size_limit(2**31 - 1)  # the default would refuse the transcript of a long recording


class Row(NamedTuple):
    origin: str  # "path:line"
    cells: dict[str, Any]
    problem: tuple[str, str] | None = None  # (BAD_LINE or BLANK_LINE, detail)


class Columns:
    """The columns that a reader wants, each with the names that it goes by. Of two in one file, the earlier counts."""

    def __init__(self, **names: str) -> None:
        self.names = names
        self.found_in = cache(self._found_in)  # JSON repeats its header on every line

    def _found_in(self, header: tuple[str, ...]) -> dict[str, str]:
        """The header's name for each column that it has."""
        present = {_plain(name): name for name in header}
        found = {key: [n for n in map(_plain, names.split()) if n in present] for key, names in self.names.items()}
        return {key: present[names[0]] for key, names in found.items() if names}


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """("path:number", line) for each line, stripped."""
    for number, line in enumerate(read_text(path).rstrip().split("\n"), start=1):
        yield f"{path}:{number}", line.strip()


def split_key(line: str) -> tuple[str, str]:
    """The first word of a line, and the rest."""
    key, rest, *_ = [*line.split(maxsplit=1), "", ""]
    return key, rest


def json_rows(path: Path, columns: Columns | None = None) -> Iterator[Row]:
    """The objects of JSON lines or a JSON array, gzipped or not: whole, or just their `columns`."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            is_array = file.read(100).lstrip().startswith("[")
            file.seek(0)
            for number, line in enumerate(map(json.dumps, json.load(file)) if is_array else file, start=1):
                origin = f"{path}:{number}"
                try:
                    cells = {**json.loads(line)}
                except (json.JSONDecodeError, TypeError):
                    yield Row(origin, {}, (BAD_LINE, "not a JSON object") if line.strip() else (BLANK_LINE, ""))
                    continue
                if columns:
                    cells = {key: cells[name] for key, name in columns.found_in(tuple(cells)).items()}
                yield Row(origin, cells)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read as JSON in UTF-8 ({error})") from error


def table_rows(path: Path, columns: Columns, keys: set[str]) -> list[Row] | None:
    """The rows under the first line that names "text" and one of the columns `keys`, or None if no line does."""
    lines = io.StringIO(read_text(path).rstrip("\n")).readlines()
    for top, line in enumerate(lines[:TITLE_LINES], start=1):
        for separator in SEPARATORS:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            names = columns.found_in(tuple(header))
            if "text" in names and keys & names.keys():
                for name in names.values():
                    require(
                        [*map(_plain, header)].count(_plain(name)) == 1, f"{path}:{top}: two columns are named {name}"
                    )
                positions = {key: header.index(name) for key, name in names.items()}
                return _rows_under(path, header, positions, lines[top:], top + 1, separator)
    return None


def _rows_under(
    path: Path, header: list[str], positions: dict[str, int], lines: list[str], first: int, separator: str
) -> list[Row]:
    def rows(numbered_cells: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
        for number, cells in numbered_cells:
            origin, cells = f"{path}:{number}", [cell.strip() for cell in cells]
            row = Row(origin, {key: cells[index] for key, index in positions.items() if index < len(cells)})
            if not any(cells):
                yield Row(origin, {}, (BLANK_LINE, ""))
            elif any(cells[len(header) :]):
                detail = f"{len(cells)} cells under {len(header)} columns; quote text that holds {separator!r}"
                yield row._replace(problem=(BAD_LINE, detail))
            elif cells != header:  # tables that were joined end to end repeat it
                yield row

    try:
        return list(rows(_quoted_cells(lines, first, separator)))
    except csv.Error as error:
        require(separator in "\t|", f"{path}:{error}")
        # Spreadsheets quote cells, but scripts write TSV without quoting, and there a quotation mark is text.
        return list(rows(enumerate((line.split(separator) for line in lines), first)))


def _quoted_cells(lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """(line number, cells) of each row, with quotation marks as spreadsheets write them."""
    reader, number = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), first
    try:
        for cells in reader:
            following = first + reader.line_num
            spans_lines = following > number + 1
            if spans_lines and separator in "\t|" and any(separator in cell.partition("\n")[2] for cell in cells):
                raise csv.Error("it swallows the next row")
            yield number, cells
            number = following
    except csv.Error as error:
        raise csv.Error(f"{number}: a quotation mark is not closed or not doubled ({error})") from error


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
