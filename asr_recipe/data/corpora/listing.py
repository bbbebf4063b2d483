"""What every corpus reader gives: utterances as their source lists them, before any audio is opened."""

import gzip
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr_recipe.errors import UserError
from asr_recipe.files import read_text

NO_AUDIO = "text without audio"
NO_TEXT = "no transcript"
BAD_LINE = "malformed line"
BLANK_LINE = "blank line"
DUPLICATE = "duplicate id"


@dataclass(slots=True)
class Utterance:
    id: str
    origin: str  # the file and line that list it
    text: str | None = None  # None: there is no transcript. "": nothing is said
    audio: str | None = None  # an absolute path
    speaker: str | None = None
    channel: int | None = None  # None mixes all channels down
    start: float = 0.0  # seconds into the file
    end: float | None = None  # None: the end of the file
    duration: float = 0.0  # set by screening where the audio is readable
    id_given: bool = True  # an id made up from the file name may be changed to keep it unique
    words: list[tuple[str, float, float]] | None = None  # (word, start, duration), seconds into the utterance
    cut: str | None = None  # JSON of a Lhotse cut that is more than a span of a file, and is kept as it is
    feature_file: str | None = None  # where that cut's features are stored
    problem: tuple[str, str] | None = None  # why it cannot be used: (reason, detail)


@dataclass(frozen=True)
class Source:
    """One list of utterances. Sources of the same role and name go into one manifest."""

    role: str  # train, dev, test, noise, or unassigned for utterances that only the report mentions
    name: str
    inputs: list[Path]  # the files and folders that decide what `read` gives
    read: Callable[[], Iterable[Utterance]]


@dataclass
class Listing:
    sources: list[Source]
    missing_parts: list[str] = field(default_factory=list)
    word_times: Path | None = None
    shar_folders: dict[str, Path] = field(default_factory=dict)  # training sources that are streamed, by name


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """("path:number", line) for each line, stripped."""
    for number, line in enumerate(read_text(path).rstrip().split("\n"), start=1):
        yield f"{path}:{number}", line.strip()


def split_key(line: str) -> tuple[str, str]:
    """The first word of a line, and the rest."""
    key, rest, *_ = [*line.split(maxsplit=1), "", ""]
    return key, rest


def read_transcripts(path: Path, allow_empty: bool = False) -> Iterator[Utterance]:
    """The lines "id text" of a file, as utterances that have no audio yet."""
    for origin, line in numbered_lines(path):
        id, text = split_key(line)
        yield Utterance(id, origin, text if text or allow_empty else None, problem=None if line else (BLANK_LINE, ""))


def json_records(path: Path) -> Iterator[tuple[str, dict[str, Any] | Utterance]]:
    """("path:number", object) for JSON lines or a JSON array, gzipped or not. A line that is no object is unusable."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            is_array = file.read(100).lstrip().startswith("[")
            file.seek(0)
            for number, line in enumerate(map(json.dumps, json.load(file)) if is_array else file, start=1):
                origin = f"{path}:{number}"
                try:
                    yield origin, {**json.loads(line)}
                except (json.JSONDecodeError, TypeError):
                    problem = (BAD_LINE, "not a JSON object") if line.strip() else (BLANK_LINE, "")
                    yield origin, Utterance("", origin, problem=problem)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read as JSON in UTF-8 ({error})") from error


def files_under(folder: Path) -> list[str]:
    """Every file below a folder in a fixed order, through links, without hidden ones such as macOS's ._ files."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(f"{parent}/{name}") not in visited
        )
        found += [f"{parent}/{name}" for name in sorted(files) if name[0] != "."]
    return found


def search_folders(folder: Path, root: str | None) -> list[Path]:
    """Where the relative paths of a list kept in `folder` may start. Kaldi's start two levels up, at the recipe."""
    return list(dict.fromkeys([*([Path(root)] if root else []), folder, Path.cwd(), *folder.parents[:2]]))


def locate(reference: str, folders: list[Path]) -> str:
    """The absolute path of a listed file, which need not exist. Windows' backslashes are understood."""
    if reference.startswith("/"):
        return reference
    spellings = dict.fromkeys([os.path.expanduser(reference), reference.replace("\\", "/")])  # noqa: PTH111
    candidates = (folder / spelling for folder in folders for spelling in spellings)
    return str(next((path for path in candidates if os.path.exists(path)), folders[0] / reference))  # noqa: PTH110
