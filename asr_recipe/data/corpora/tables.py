"""Tables with a row for each utterance: TSV, CSV, and JSON lines as NeMo writes them."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from asr_recipe.data.corpora.finder import Finder
from asr_recipe.data.corpora.listing import Utterance
from asr_recipe.data.corpora.rows import BAD_LINE, Columns, Row, json_rows, numbered_lines, table_rows
from asr_recipe.errors import UserError, require

COLUMNS = Columns(
    audio="audio audio_filepath audio_path audio_file path wav wav_filename wav_path filepath file_path file_name "
    "filename file",
    text="text transcript transcription sentence",
    id="id utt_id utterance_id",
    speaker="speaker speaker_id spk_id client_id",
    channel="channel",
    start="start start_time offset",
    end="end end_time stop",
    duration="duration",
)
CHANNEL_NAMES = {"a": 0, "left": 0, "l": 0, "b": 1, "right": 1, "r": 1}
TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
THOUSANDS_MARK = re.compile(r"(?<=\d)(?:[ ']|,(?=\d{3}\.)|\.(?=\d{3},))")  # only where it can be nothing else
AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_table(finder: Finder, path: Path) -> Iterator[Utterance]:
    if (rows := table_rows(path, COLUMNS, {"audio"})) is None:
        start = next((line for _, line in numbered_lines(path) if line), "")[:100]
        raise UserError(f"{path}: needs a header row with the columns 'audio' and 'text', but starts with {start!r}")
    return _utterances(rows, finder)


def read_json_lines(finder: Finder, path: Path) -> Iterator[Utterance]:
    rows = [
        Row(origin, {key: str(cell).strip() for key, cell in cells.items() if cell is not None}, problem)
        for origin, cells, problem in json_rows(path, COLUMNS)
    ]
    return _utterances(rows, finder)


def _utterances(rows: list[Row], finder: Finder) -> Iterator[Utterance]:
    # Where nothing has a start, durations only describe whole files, and are often rounded or in other units.
    time_keys = ("start", "end", "duration") if any("start" in row.cells for row in rows) else ("end",)
    _refuse_ambiguous_commas(rows, time_keys)
    for origin, cells, problem in rows:
        audio = finder.file(cells["audio"]) if cells.get("audio") else None
        utterance = Utterance(cells.get("id", ""), origin, cells.get("text"), audio, cells.get("speaker") or None)
        try:
            times = {key: _seconds(key, cells[key]) for key in time_keys if cells.get(key)}
            require(cells.get("start") != "" or "end" not in times, "it has an end but its start is empty")
            utterance.start = times.get("start", 0.0)
            utterance.end = times.get("end", utterance.start + times["duration"] if "duration" in times else None)
            utterance.channel = _channel(cells["channel"]) if cells.get("channel") else None
        except ValueError as error:
            problem = problem or (BAD_LINE, str(error))
        utterance.problem = problem
        if cells and not utterance.id:
            utterance.id, utterance.id_given = _made_up_id(utterance), False
        yield utterance


def _refuse_ambiguous_commas(rows: list[Row], keys: tuple[str, ...]) -> None:
    """1,234 is a decimal only if another cell, such as 0,5, shows that this table writes them so."""
    commas = [(row.origin, row.cells[key]) for row in rows for key in keys if "," in row.cells.get(key, "")]
    ambiguous = [(origin, cell) for origin, cell in commas if AMBIGUOUS_COMMA.fullmatch(cell)]
    if ambiguous and sum("." not in cell for _, cell in commas) == len(ambiguous):
        origin, cell = ambiguous[0]
        readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise UserError(f"{origin}: {cell} could be {readings} seconds; write times with a decimal point")


def _seconds(key: str, cell: str) -> float:
    if cell.replace(".", "", 1).isdecimal():
        return float(cell)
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
