"""Kaldi data folders: wav.scp and text, with utt2spk and segments if they are there."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from asr_recipe.data.corpora.finder import Finder
from asr_recipe.data.corpora.listing import DUPLICATE, Utterance, read_transcripts
from asr_recipe.data.corpora.rows import BAD_LINE, numbered_lines, split_key

SPEED_COPY = re.compile(r"^(sp\d\.\d+)-(.*)")


def files_of(folder: Path) -> list[Path]:
    optional = [folder / "utt2spk", folder / "segments"]
    return [folder / "wav.scp", folder / "text", *filter(Path.exists, optional)]


def read_folder(finder: Finder, wav_scp: Path, text: Path, *optional: Path) -> Iterator[Utterance]:
    files = {file.name: file for file in optional}
    spans, repeated = _by_id(_recordings(wav_scp, finder))
    yield from repeated
    if "segments" in files:
        spans, repeated = _by_id(_segments(files["segments"], spans))
        yield from repeated
    speakers = {id: speaker for _, id, speaker in _entries(files["utt2spk"])} if "utt2spk" in files else {}

    transcribed = set()
    for line in read_transcripts(text, allow_empty=True):
        transcribed.add(line.id)
        # Copies made by Kaldi's speed perturbation take Lhotse's mark, by which the later stages know them.
        id, speaker = (SPEED_COPY.sub(r"\2_\1", name) for name in (line.id, speakers.get(line.id, "")))
        yield replace(spans.get(line.id, line), id=id, origin=line.origin, text=line.text, speaker=speaker or None)
    yield from (span for id, span in spans.items() if id not in transcribed)


def _entries(path: Path) -> Iterator[tuple[str, str, str]]:
    return ((origin, *split_key(line)) for origin, line in numbered_lines(path) if line)


def _recordings(path: Path, finder: Finder) -> Iterator[Utterance]:
    for origin, id, source in _entries(path):
        if source.endswith("|"):
            yield Utterance(id, origin, audio=finder.output_of(source[:-1].strip(), origin))
        else:
            yield Utterance(id, origin, audio=finder.file(source) if source else None)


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
