"""Tables with a row for each utterance: TSV, CSV, and JSON lines as NeMo writes them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from asr_recipe.data.corpora.listing import BAD_LINE, BLANK_LINE, Utterance, json_records, locate
from asr_recipe.errors import UserError, require
from asr_recipe.files import read_text

COLUMNS = {  # the names that each column goes by; of two in one table, the earlier counts
    "audio": "audio audio_filepath audio_path audio_file path wav wav_filename wav_path filepath file_path file_name "
    "filename file",
    "text": "text transcript transcription sentence",
    "id": "id utt_id utterance_id",
    "speaker": "speaker speaker_id spk_id client_id",
    "channel": "channel",
    "start": "start start_time offset",
    "end": "end end_time stop",
    "duration": "duration",
}
SEPARATORS = "\t,;|"
TITLE_LINES = 50  # how far down the header may be
CHANNEL_NAMES = {"a": 0, "left": 0, "l": 0, "b": 1, "right": 1, "r": 1}
TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
THOUSANDS_MARK = re.compile(r"(?<=\d)(?:[ ']|,(?=\d{3}\.)|\.(?=\d{3},))")  # only where it can be nothing else
AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")

Row = dict[str, str]  # by the keys of COLUMNS


def names_audio(names: Iterable[str]) -> bool:
    return "audio" in _columns(tuple(names))


def read_table(path: Path, audio_folders: list[Path]) -> Iterator[Utterance]:
    lines = io.StringIO(read_text(path).rstrip("\n")).readlines()
    top, separator, header = _find_header(path, lines)
    columns = _columns(header)
    for index in columns.values():
        repeats = [plain_name(name) for name in header].count(plain_name(header[index]))
        require(repeats == 1, f"{path}:{top}: two columns are named {header[index]}")
    rows, overfull = [], {}
    for number, cells in split_rows(path, lines[top:], separator, top):
        origin, cells = f"{path}:{number}", [cell.strip() for cell in cells]
        row = {key: cells[index] for key, index in columns.items() if index < len(cells)}
        if not any(cells):
            yield Utterance("", origin, problem=(BLANK_LINE, ""))
        elif any(cells[len(header) :]):
            overfull[origin] = f"{len(cells)} cells under {len(header)} columns; quote text that holds {separator!r}"
            rows.append((origin, row))
        elif tuple(cells) != header:  # tables that were joined end to end repeat it
            rows.append((origin, row))
    for utterance in _utterances(rows, audio_folders):
        if utterance.origin in overfull:
            utterance.problem = BAD_LINE, overfull[utterance.origin]
        yield utterance


def read_json_lines(path: Path, audio_folders: list[Path]) -> Iterator[Utterance]:
    rows = []
    for origin, record in json_records(path):
        if isinstance(record, dict):
            values = list(record.values())
            cells = {key: values[index] for key, index in _columns(tuple(record)).items()}
            rows.append((origin, {key: str(cell).strip() for key, cell in cells.items() if cell is not None}))
        else:
            yield record
    yield from _utterances(rows, audio_folders)


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


@cache
def _columns(header: tuple[str, ...]) -> dict[str, int]:
    """The position of each column that the header has."""
    positions = {plain_name(name): index for index, name in enumerate(header)}
    found = {key: [n for n in map(plain_name, names.split()) if n in positions] for key, names in COLUMNS.items()}
    return {key: positions[names[0]] for key, names in found.items() if names}


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, tuple[str, ...]]:
    """Its line number, the separator, and its cells."""
    for number, line in enumerate(lines[:TITLE_LINES], start=1):
        for separator in SEPARATORS:
            header = tuple(cell.strip().strip('"') for cell in line.split(separator))
            if {"audio", "text"} <= _columns(header).keys():
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                return number, separator, tuple(map(str.strip, cells))
    start = next((line.strip() for line in lines if line.strip()), "")[:100]
    raise UserError(f"{path}: needs a header row with the columns 'audio' and 'text', but starts with {start!r}")


def split_rows(path: Path, lines: list[str], separator: str, top: int) -> list[tuple[int, list[str]]]:
    """(line number, cells) of each row."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    rows, number = [], top + 1
    try:
        for cells in reader:
            if any("\n" in cell and separator in cell.partition("\n")[2] for cell in cells) and separator in "\t|":
                raise csv.Error("a quotation mark swallows the next row")
            rows.append((number, cells))
            number = top + reader.line_num + 1
    except csv.Error as error:
        require(separator in "\t|", f"{path}:{number}: a quotation mark is not closed or not doubled ({error})")
        # Spreadsheets quote cells, but scripts write TSV without quoting, and there a quotation mark is text.
        return [(number, line.split(separator)) for number, line in enumerate(lines, start=top + 1)]
    return rows


def _utterances(rows: list[tuple[str, Row]], audio_folders: list[Path]) -> Iterator[Utterance]:
    # Where nothing has a start, durations only describe whole files, and are often rounded or in other units.
    keys = ("start", "end", "duration") if any("start" in row for _, row in rows) else ("end",)
    commas = [(origin, row[key]) for origin, row in rows for key in keys if "," in row.get(key, "")]
    ambiguous = [(origin, cell) for origin, cell in commas if AMBIGUOUS_COMMA.fullmatch(cell)]
    if ambiguous and sum("." not in cell for _, cell in commas) == len(ambiguous):  # no other cell settles it
        origin, cell = ambiguous[0]
        readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise UserError(f"{origin}: {cell} could be {readings} seconds; write times with a decimal point")
    find_audio = cache(lambda reference: locate(reference, audio_folders))
    for origin, row in rows:
        audio = find_audio(row["audio"]) if row.get("audio") else None
        utterance = Utterance(row.get("id", ""), origin, row.get("text"), audio, row.get("speaker") or None)
        try:
            times = {key: _seconds(key, row[key]) for key in keys if row.get(key)}
            require(row.get("start") != "" or "end" not in times, "it has an end but its start is empty")
            utterance.start = times.get("start", 0.0)
            utterance.end = times.get("end", utterance.start + times["duration"] if "duration" in times else None)
            utterance.channel = _channel(row["channel"]) if row.get("channel") else None
        except ValueError as error:
            utterance.problem = BAD_LINE, str(error)
        if not utterance.id:
            utterance.id, utterance.id_given = _made_up_id(utterance), False
        yield utterance


def _seconds(key: str, cell: str) -> float:
    number = THOUSANDS_MARK.sub("", unicodedata.normalize("NFKC", cell)).replace(",", ".")
    if not (time := TIME.fullmatch(number)):
        raise ValueError(f"its {key}, {cell!r}, is neither seconds nor hours:minutes:seconds")
    return 3600 * int(time[1] or 0) + 60 * int(time[2] or 0) + float(time[3])


def _channel(cell: str) -> int:
    number = cell.removesuffix(".0")  # pandas writes a column that has gaps as floats
    if not number.isdecimal() and cell.lower() not in CHANNEL_NAMES:
        raise ValueError(f"its channel, {cell!r}, is neither a number from 0 nor left or right")
    return int(number) if number.isdecimal() else CHANNEL_NAMES[cell.lower()]


def _made_up_id(utterance: Utterance) -> str:
    channel = "" if utterance.channel is None else f"-ch{utterance.channel}"
    start = f"-{round(1000 * utterance.start):08}" if utterance.start else ""
    return f"{Path(utterance.audio or utterance.origin).stem}{channel}{start}"
