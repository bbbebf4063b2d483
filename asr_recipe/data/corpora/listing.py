"""What every corpus reader gives: utterances as their source lists them, before any audio is opened."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asr_recipe.data.corpora.rows import BLANK_LINE, numbered_lines, split_key

NO_AUDIO = "text without audio"
NO_TEXT = "no transcript"
DUPLICATE = "duplicate id"


class AudioInfo(NamedTuple):
    sample_rate: int
    channels: int
    frames: int
    digest: str  # of the decoded samples, so a WAV file and its FLAC copy agree

    @property
    def duration(self) -> float:
        return self.frames / self.sample_rate


class Command(NamedTuple):
    """A shell command that prints an audio file."""

    line: str
    folder: Path  # where it runs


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
    info: AudioInfo | None = None  # set by screening where the audio is readable
    feature_state: str = ""  # set by screening where the feature file is there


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
    # Reading the sources adds to these two:
    commands: dict[str, Command] = field(default_factory=dict)  # by the file that keeps the output
    watched: set[str] = field(default_factory=set)  # files, other than the utterances' own, whose change would matter

    def inputs(self) -> set[Path]:
        """The files and folders that decide what is listed."""
        lists = {path for source in self.sources for path in source.inputs}
        return {*lists, *self.shar_folders.values(), *filter(None, [self.word_times])}


def read_transcripts(path: Path, allow_empty: bool = False) -> Iterator[Utterance]:
    """The lines "id text" of a file, as utterances that have no audio yet."""
    for origin, line in numbered_lines(path):
        id, text = split_key(line)
        yield Utterance(id, origin, text if text or allow_empty else None, problem=None if line else (BLANK_LINE, ""))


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
