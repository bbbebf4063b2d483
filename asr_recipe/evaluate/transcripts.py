"""Transcript files as people have them, and which hypothesis belongs to which reference."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from asr_recipe.audio import AUDIO_SUFFIXES, UNREADABLE_SUFFIXES
from asr_recipe.data.corpora.rows import BLANK_LINE, Columns, Row, json_rows, numbered_lines, split_key, table_rows
from asr_recipe.data.corpora.tables import COLUMNS
from asr_recipe.errors import UserError, require
from asr_recipe.evaluate.scoring import Score, name_some, score
from asr_recipe.files import read_text
from asr_recipe.text.policy import TextConfig

# A recogniser's output may hold both, as NeMo's does. Taking its "text" would score the reference against itself.
_REFERENCE_COLUMNS, _HYPOTHESIS_COLUMNS = (
    Columns(id=COLUMNS.names["id"], audio=COLUMNS.names["audio"], text=f"{first} {COLUMNS.names['text']}")
    for first in ("reference ref", "hypothesis hyp prediction pred_text")
)
_AUDIO_SUFFIXES = (*AUDIO_SUFFIXES, *UNREADABLE_SUFFIXES)  # other systems read these too
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_TRN_LINE = re.compile(r"(.*)\(([^\s()]+)\)")


@dataclass(frozen=True)
class Transcript:
    origin: str
    id: str  # this or `audio` may be empty
    audio: str
    text: str

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.audio.replace("\\", "/"))

    def folders(self) -> list[str]:
        """Their names, innermost first."""
        return [name for name in self.path.parent.parts[::-1] if name.strip("./")]

    def aliases(self) -> list[tuple[str, str]]:
        """What it may go by in the other file, surest first: its id, then ever shorter tails of its audio path."""
        path = self.path
        parts = [*path.parts[:-1], path.stem]
        tails = [("audio", "/".join(parts[start:])) for start in range(len(parts))]
        # An id that only repeats the stem says less than the path: two folders may each have a 001.wav.
        keys = [*tails, ("id", self.id)] if self.id == path.stem else [("id", self.id), *tails]
        return [(kind, value) for kind, value in keys if value]


def score_files(reference: Path, hypothesis: Path, policy: TextConfig) -> Score:
    """Score two transcript files, which need not be in the same format."""
    references = _read(reference, _REFERENCE_COLUMNS)
    require(references, f"{reference}: holds no transcripts")
    uses = Counter(transcript.id for transcript in references)  # ids that are stems may repeat between folders
    names = [t.id if t.id and (uses[t.id] == 1 or t.id != Path(t.audio).stem) else t.audio for t in references]
    reference_texts = _texts_by_name(names, references)
    owners = defaultdict(list)
    for name, transcript in zip(names, references):
        for key in transcript.aliases():
            owners[key].append(name)
    hypotheses = _read(hypothesis, _HYPOTHESIS_COLUMNS)
    matches = [_reference_name(transcript, owners) for transcript in hypotheses]
    for i in _from_other_folders(hypotheses, list(map(dict(zip(names, references)).get, matches))):
        matches[i] = hypotheses[i].audio
    require(
        not matches or any(name in reference_texts for name in matches),
        f"{hypothesis} has no utterance in common with {reference}: it has {name_some(matches, 3)}, "
        f"and the reference has {name_some(names, 3)}",
    )
    return score(reference_texts, _texts_by_name(matches, hypotheses), policy)


def _read(path: Path, columns: Columns) -> list[Transcript]:
    """A Kaldi data folder stands for its `text`."""
    transcripts = []
    for origin, cells, problem in _rows(path / "text" if path.is_dir() else path, columns):
        if problem:
            require(problem[0] == BLANK_LINE, f"{origin}: {problem[1]}")
            continue
        id, audio = ("" if cells.get(key) is None else str(cells[key]).strip() for key in ("id", "audio"))
        if not isinstance(cells.get("text"), str) or not (id or audio):
            raise UserError(f"{origin}: needs a 'text', and an 'id' or an 'audio'")
        audio = audio or (id if id.lower().endswith(_AUDIO_SUFFIXES) else "")
        transcripts.append(Transcript(origin, id, audio, cells["text"]))
    return transcripts


def _rows(path: Path, columns: Columns) -> Iterable[Row]:
    if path.suffix in (".jsonl", ".gz") or _JSON_START.match(read_text(path)):
        return json_rows(path, columns)
    if (rows := table_rows(path, columns, {"id", "audio"})) is not None:
        return (row._replace(cells={"text": ""} | row.cells) for row in rows)  # an empty last cell may be left out
    return _line_rows(path)


def _line_rows(path: Path) -> Iterator[Row]:
    """Lines of `ID text`, `PATH<TAB>text` or sclite's `text (ID)`, whichever most of them are."""
    lines = {origin: line for origin, line in numbered_lines(path) if line}
    has_tabs = 2 * sum("\t" in line for line in lines.values()) > len(lines)
    is_trn = not has_tabs and 2 * sum(bool(_TRN_LINE.fullmatch(line)) for line in lines.values()) > len(lines)
    is_table = all(line.count("\t") > 1 or _has_cells(line) for line in lines.values())
    require(
        is_trn or not lines or not is_table,
        f"{path}: looks like a table, so it needs a header row with the columns 'id' (or 'audio') and 'text'",
    )
    for origin, line in lines.items():
        key, _, text = line.partition("\t")  # a path may have spaces
        if is_trn:
            if not (trn := _TRN_LINE.fullmatch(line)):
                raise UserError(f"{origin}: expected 'text (id)', as on the other lines")
            text, key = trn.groups()
        elif not has_tabs and not key.lower().endswith(_AUDIO_SUFFIXES):
            key, text = split_key(line)
        yield Row(origin, {"id": key, "text": text})


def _has_cells(line: str) -> bool:
    return bool(re.match(r"\S*[,;|]", line)) and not line.partition("\t")[0].lower().endswith(_AUDIO_SUFFIXES)


def _reference_name(hypothesis: Transcript, owners: dict[tuple[str, str], list[str]]) -> str:
    """The name of the reference that `hypothesis` answers, or its own if there is none."""
    keys = hypothesis.aliases()
    crossed = [("audio" if kind == "id" else "id", value) for kind, value in keys]  # one file's ids, the other's stems
    own_name = hypothesis.audio or hypothesis.id
    names = next((owners[key] for key in keys + crossed if key in owners), [own_name])
    require(len(names) == 1, f"{hypothesis.origin}: {own_name} fits several references: {name_some(names, 3)}")
    return names[0]


def _from_other_folders(hypotheses: list[Transcript], references: list[Transcript | None]) -> list[int]:
    """Those that share only a file name with their reference, though others show that the folders should agree."""
    agree = {}  # for each pair of folders, from the innermost
    for i, (hypothesis, reference) in enumerate(zip(hypotheses, references)):
        if reference and (hypothesis.id != reference.id or hypothesis.id in ("", hypothesis.audio)):
            agree[i] = [own == other for own, other in zip(hypothesis.folders(), reference.folders())]
    deepest = max(([*each, False].index(False) for each in agree.values()), default=0)
    return [i for i, each in agree.items() if not all(each[:deepest])]


def _texts_by_name(names: list[str], transcripts: list[Transcript]) -> dict[str, str]:
    found: dict[str, Transcript] = {}
    for name, transcript in zip(names, transcripts):
        first = found.setdefault(name, transcript)
        require(first is transcript, f"{transcript.origin}: a second transcript of {name}, after {first.origin}")
    return {name: transcript.text for name, transcript in found.items()}
