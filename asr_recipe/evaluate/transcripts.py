"""Transcript files as people have them, and which hypothesis belongs to which reference."""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from asr_recipe.audio import AUDIO_SUFFIXES
from asr_recipe.data.corpora.listing import BLANK_LINE, json_records, split_key
from asr_recipe.data.corpora.tables import COLUMNS, SEPARATORS, TITLE_LINES, plain_name, split_rows
from asr_recipe.errors import UserError, require
from asr_recipe.evaluate.scoring import Score, name_some, score
from asr_recipe.files import read_text
from asr_recipe.text.policy import TextConfig

# A recogniser's output may hold both, as NeMo's does. Taking its "text" would score the reference against itself.
_REFERENCE_COLUMNS = f"reference ref {COLUMNS['text']}"
_HYPOTHESIS_COLUMNS = f"hypothesis hyp prediction pred_text {COLUMNS['text']}"
_AUDIO_SUFFIXES = (*AUDIO_SUFFIXES, ".m4a", ".mp4", ".webm")  # other systems read these too
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_TRN_LINE = re.compile(r"(.*)\(([^\s()]+)\)")

_Record = tuple[str, dict[str, Any]]  # "path:line", and the values by plain column name


@dataclass(frozen=True)
class Transcript:
    origin: str
    id: str  # this or `audio` may be empty
    audio: str
    text: str

    def aliases(self) -> list[tuple[str, str]]:
        """What it may go by in the other file, surest first: its id, then ever shorter tails of its audio path."""
        path = PurePosixPath(self.audio.replace("\\", "/"))
        parts = [*path.parts[:-1], path.stem]
        tails = [("audio", "/".join(parts[start:])) for start in range(len(parts))]
        # An id that only repeats the stem says less than the path: two folders may each have a 001.wav.
        keys = [*tails, ("id", self.id)] if self.id == path.stem else [("id", self.id), *tails]
        return [(kind, value) for kind, value in keys if value]


def score_files(reference: Path, hypothesis: Path, policy: TextConfig) -> Score:
    """Score two transcript files, which need not be in the same format."""
    references = read_transcripts(reference, _REFERENCE_COLUMNS)
    require(references, f"{reference}: holds no transcripts")
    uses = Counter(transcript.id for transcript in references)  # ids that are stems may repeat between folders
    names = [t.id if t.id and (uses[t.id] == 1 or t.id != Path(t.audio).stem) else t.audio for t in references]
    reference_texts = _texts_by_name(names, references)
    owners = defaultdict(list)
    for name, transcript in zip(names, references):
        for key in transcript.aliases():
            owners[key].append(name)
    hypotheses = read_transcripts(hypothesis, _HYPOTHESIS_COLUMNS)
    matches = [_reference_name(transcript, owners) for transcript in hypotheses]
    require(
        not matches or any(name in reference_texts for name in matches),
        f"{hypothesis} has no utterance in common with {reference}: it has {name_some(matches, 3)}, "
        f"and the reference has {name_some(names, 3)}",
    )
    return score(reference_texts, _texts_by_name(matches, hypotheses), policy)


def read_transcripts(path: Path, text_columns: str = COLUMNS["text"]) -> list[Transcript]:
    """Read JSON lines, a table with a header, sclite's trn, or `ID text` and `PATH<TAB>text` lines.

    The text comes from the first of `text_columns` that is there. A Kaldi data folder stands for its `text`.
    """
    path = path / "text" if path.is_dir() else path
    names = [[plain_name(name) for name in group.split()] for group in (COLUMNS["id"], COLUMNS["audio"], text_columns)]
    transcripts = []
    for origin, record in _records(path, {*names[0], *names[1]}, set(names[2])):
        id, audio, text = (next((record[name] for name in group if name in record), None) for group in names)
        id, audio = ("" if value is None else str(value).strip() for value in (id, audio))
        if not isinstance(text, str) or not (id or audio):
            raise UserError(f"{origin}: needs a 'text', and an 'id' or an 'audio'")
        transcripts.append(Transcript(origin, id, audio or (id if id.lower().endswith(_AUDIO_SUFFIXES) else ""), text))
    return transcripts


def _records(path: Path, key_columns: set[str], text_columns: set[str]) -> Iterator[_Record]:
    if path.suffix in (".jsonl", ".gz") or _JSON_START.match(content := read_text(path)):
        return _json_records(path)
    lines = io.StringIO(content).readlines()
    for top, line in enumerate(lines[:TITLE_LINES], start=1):
        for separator in SEPARATORS:
            header = [plain_name(cell).strip('"') for cell in line.split(separator)]
            if key_columns.intersection(header) and text_columns.intersection(header):
                repeated = sorted(name for name in key_columns | text_columns if header.count(name) > 1)
                require(not repeated, f"{path}:{top}: two columns are named {name_some(repeated)}")
                return _table_records(path, header, split_rows(path, lines[top:], separator, top))
    return _line_records(path, {f"{path}:{number}": line for number, line in enumerate(lines, 1) if line.strip()})


def _json_records(path: Path) -> Iterator[_Record]:
    for origin, record in json_records(path):
        if isinstance(record, dict):
            yield origin, {plain_name(name): value for name, value in record.items()}
        else:
            require(record.problem == (BLANK_LINE, ""), f"{origin}: not a JSON object")


def _table_records(path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> Iterator[_Record]:
    for number, cells in rows:
        extra = "".join(cells[len(header) :]).strip()
        require(not extra, f"{path}:{number}: {len(cells)} cells under {len(header)} columns; quote the text")
        if "".join(cells).strip() and list(map(plain_name, cells)) != header:  # joined tables repeat the header
            yield f"{path}:{number}", dict.fromkeys(header, "") | dict(zip(header, cells))


def _line_records(path: Path, lines: dict[str, str]) -> Iterator[_Record]:
    is_trn = 2 * sum(bool(_TRN_LINE.fullmatch(line.strip())) for line in lines.values()) > len(lines)
    has_tabs = 2 * sum("\t" in line.strip() for line in lines.values()) > len(lines)
    cells = [line.strip().count("\t") > 1 or re.search("[,;|]", line.split()[0]) for line in lines.values()]
    require(
        is_trn or not lines or not all(cells),
        f"{path}: looks like a table, so it needs a header row with the columns 'id' (or 'audio') and 'text'",
    )
    for origin, line in lines.items():
        key, _, text = line.strip().partition("\t")  # a path may have spaces
        if has_tabs or key.lower().endswith(_AUDIO_SUFFIXES):
            yield origin, {"id": key, "text": text}
        elif not is_trn:
            yield origin, dict(zip(("id", "text"), split_key(line)))
        elif trn := _TRN_LINE.fullmatch(line.strip()):
            yield origin, {"id": trn[2], "text": trn[1]}
        else:
            raise UserError(f"{origin}: expected 'text (id)', as on the other lines")


def _reference_name(hypothesis: Transcript, owners: dict[tuple[str, str], list[str]]) -> str:
    """The name of the reference that `hypothesis` answers, or its own if there is none."""
    keys = hypothesis.aliases()
    crossed = [("audio" if kind == "id" else "id", value) for kind, value in keys]  # one file's ids, the other's stems
    own_name = hypothesis.audio or hypothesis.id
    names = next((owners[key] for key in keys + crossed if key in owners), [own_name])
    require(len(names) == 1, f"{hypothesis.origin}: {own_name} fits several references: {name_some(names, 3)}")
    return names[0]


def _texts_by_name(names: list[str], transcripts: list[Transcript]) -> dict[str, str]:
    found: dict[str, Transcript] = {}
    for name, transcript in zip(names, transcripts):
        first = found.setdefault(name, transcript)
        require(first is transcript, f"{transcript.origin}: a second transcript of {name}, after {first.origin}")
    return {name: transcript.text for name, transcript in found.items()}
