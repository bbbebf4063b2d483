"""Kaldi data folders: wav.scp and text, with utt2spk and segments if they are there."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from asr_recipe.data.corpora.commands import Commands
from asr_recipe.data.corpora.listing import (
    BAD_LINE,
    DUPLICATE,
    Utterance,
    locate,
    numbered_lines,
    read_transcripts,
    split_key,
)

SPEED_COPY = re.compile(r"^(sp\d\.\d+)-(.*)")


def files_of(folder: Path) -> list[Path]:
    optional = [folder / "utt2spk", folder / "segments"]
    return [folder / "wav.scp", folder / "text", *filter(Path.exists, optional)]


def read_folder(folder: Path, audio_folders: list[Path], commands: Commands) -> Iterator[Utterance]:
    recordings, repeated = _by_id(_recordings(folder / "wav.scp", audio_folders, commands))
    yield from repeated
    spans = recordings
    if (folder / "segments").exists():
        spans, repeated = _by_id(_segments(folder / "segments", recordings))
        yield from repeated
    speakers = {id: speaker for _, id, speaker in _entries(folder / "utt2spk")} if (folder / "utt2spk").exists() else {}

    transcribed = set()
    for line in read_transcripts(folder / "text", allow_empty=True):
        transcribed.add(line.id)
        # Copies made by Kaldi's speed perturbation take Lhotse's mark, by which the later stages know them.
        id, speaker = (SPEED_COPY.sub(r"\2_\1", name) for name in (line.id, speakers.get(line.id, "")))
        yield replace(spans.get(line.id, line), id=id, origin=line.origin, text=line.text, speaker=speaker or None)
    yield from (span for id, span in spans.items() if id not in transcribed)


def _entries(path: Path) -> Iterator[tuple[str, str, str]]:
    return ((origin, *split_key(line)) for origin, line in numbered_lines(path) if line)


def _recordings(path: Path, folders: list[Path], commands: Commands) -> Iterator[Utterance]:
    for origin, id, source in _entries(path):
        if source.endswith("|"):
            yield Utterance(id, origin, audio=commands.plan(source[:-1].strip(), folders, origin))
        else:
            yield Utterance(id, origin, audio=locate(source, folders) if source else None)


def _segments(path: Path, recordings: dict[str, Utterance]) -> Iterator[Utterance]:
    for origin, id, rest in _entries(path):
        segment = Utterance(id, origin)
        try:
            recording, start, end, *channel = rest.split()
            segment.start, segment.end = float(start), None if float(end) == -1 else float(end)
            segment.channel = int(channel[0]) if channel else None
            segment.audio = recordings[recording].audio if recording in recordings else None
        except ValueError:
            segment.problem = BAD_LINE, f"{origin} is not 'utterance recording start end'"
        yield segment


def _by_id(entries: Iterator[Utterance]) -> tuple[dict[str, Utterance], list[Utterance]]:
    """The first entry for each id, and the others."""
    first: dict[str, Utterance] = {}
    repeated = []
    for entry in entries:
        if first.setdefault(entry.id, entry) is not entry:
            repeated.append(replace(entry, problem=(DUPLICATE, f"first at {first[entry.id].origin}")))
    return first, repeated
