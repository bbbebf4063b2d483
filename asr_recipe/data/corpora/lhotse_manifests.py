"""Lhotse manifests: cuts, or recordings with supervisions. Every supervision becomes an utterance."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asr_recipe.data.corpora.finder import Finder
from asr_recipe.data.corpora.listing import Utterance
from asr_recipe.data.corpora.rows import BAD_LINE, json_rows
from asr_recipe.data.cuts import Record, lhotse_cut, supervisions_of
from asr_recipe.errors import UserError

TOLERANCE_SECONDS = 0.01  # a supervision this close to its cut's ends spans it


def read_cuts(finder: Finder, path: Path) -> Iterator[Utterance]:
    return _each_record(path, lambda cut, origin: _utterances(_localised(cut, finder, origin), origin))


def read_supervisions(finder: Finder, path: Path, recordings_path: Path) -> Iterator[Utterance]:
    recordings: dict[str, Record] = {}
    supervised = set()

    def remember(recording: Record, origin: str) -> list[Utterance]:
        recordings[recording["id"]] = _localised(recording, finder, origin)
        return []

    def read(said: Record, origin: str) -> Iterable[Utterance]:
        supervised.add(said["recording_id"])
        if not (recording := recordings.get(said["recording_id"])):
            return [Utterance(said["id"], origin, said.get("text"), duration=said["duration"])]
        channel = said.get("channel", 0)
        cut = {key: said[key] for key in ("id", "start", "duration")}
        cut |= {"channel": channel, "recording": recording, "supervisions": [said | {"start": 0.0}]}
        return _utterances(cut | {"type": "MonoCut" if isinstance(channel, int) else "MultiCut"}, origin)

    yield from _each_record(recordings_path, remember)
    yield from _each_record(path, read)
    for id, recording in recordings.items():
        if id not in supervised:
            yield Utterance(id, str(recordings_path), duration=recording.get("duration", 0.0))


def _localised(record: Record, finder: Finder, origin: str) -> Record:
    """Make every path absolute and every command a file, at any depth, so that loading the cut only reads files."""
    record.pop("custom", None)
    record.pop("alignment", None)
    if record.get("type") == "command":
        record.update(type="file", source=finder.output_of(record["source"], origin))
    elif "source" in record:
        record.update(type="file", source=finder.file(record["source"]))
    elif record.get("storage_path"):
        record["storage_path"] = finder.file(record["storage_path"])
    for value in record.values():
        if type(value) is dict:
            _localised(value, finder, origin)
        elif type(value) is list:
            for item in value:
                if type(item) is dict:
                    _localised(item, finder, origin)
    return record


def _each_record(path: Path, read: Callable[[Record, str], Iterable[Utterance]]) -> Iterator[Utterance]:
    for origin, record, problem in json_rows(path):
        try:
            yield from [Utterance("", origin, problem=problem)] if problem else list(read(record, origin))
        except UserError:
            raise
        except (LookupError, TypeError, ValueError, AssertionError, AttributeError) as error:
            yield Utterance(str(record.get("id", "")), origin, problem=(BAD_LINE, f"not valid for Lhotse: {error!r}"))


def _utterances(cut: Record, origin: str) -> Iterator[Utterance]:
    supervisions = supervisions_of(cut)
    if not supervisions:
        yield Utterance(str(cut["id"]), origin, duration=float(cut["duration"]) if "duration" in cut else 0.0)
    for index, said in enumerate(supervisions):
        id = str(cut["id"] if len(supervisions) == 1 else said["id"])
        text, speaker = (None if said.get(key) is None else str(said[key]) for key in ("text", "speaker"))
        utterance = Utterance(id, origin, text, speaker=speaker, duration=float(said["duration"]))
        channel = said.get("channel", 0) if cut["type"] == "MultiCut" else cut.get("channel", 0)
        try:
            if "tracks" in cut or not _point_at_audio(utterance, cut, said, channel) or cut.get("features"):
                _keep_cut(utterance, cut, index)
        except ValueError as error:
            utterance.problem = BAD_LINE, str(error)
        yield utterance


def _point_at_audio(utterance: Utterance, cut: Record, said: Record, channel: int | list[int]) -> bool:
    """Set the file, channel and span that the utterance comes from, and say whether that is all there is to it."""
    if not (recording := cut.get("recording")):
        return False
    channels = [channel] if isinstance(channel, int) else channel
    source = next((source for source in recording["sources"] if channels[0] in source["channels"]), None)
    if source is None:
        raise ValueError(f"its recording has no channel {channels[0]}")
    transforms = recording.get("transforms") or []
    speed = math.prod(each["kwargs"]["factor"] for each in transforms if each["name"] in ("Speed", "Tempo"))
    utterance.audio = source["source"]
    utterance.channel = source["channels"].index(channels[0]) if len(channels) == 1 else None
    utterance.start = round(speed * (cut["start"] + said["start"]), 8)
    utterance.end = utterance.start + speed * said["duration"]
    resampled_only = all(each["name"] == "Resample" for each in transforms)  # read_audio does that without scipy
    return resampled_only and (len(channels) == 1 or channels == source["channels"])


def _keep_cut(utterance: Utterance, cut: Record, index: int) -> None:
    """Keep a cut that carries features, transforms or a mix, trimmed to its supervision at `index`."""
    said, *others = supervisions_of(cut)
    spanned = "duration" in cut and abs(said["start"]) + abs(said["duration"] - cut["duration"]) <= TOLERANCE_SECONDS
    if others or not spanned or said.get("channel", 0) != cut["channel"]:
        whole = lhotse_cut(json.dumps(cut))
        segment = whole.supervisions[index]
        if segment.start < -TOLERANCE_SECONDS or segment.end > whole.duration + TOLERANCE_SECONDS:
            raise ValueError(f"the supervision {segment.id} reaches outside its cut")
        alone = whole.filter_supervisions(lambda other: other.id == segment.id)
        alone = alone.map_supervisions(lambda only: only.trim(whole.duration))
        cut = next(iter(alone.trim_to_supervisions())).to_dict()
    utterance.cut = json.dumps(cut)
    while "tracks" in cut:  # a mix is checked by the track that holds the speech
        cut = next(track["cut"] for track in cut["tracks"] if supervisions_of(track["cut"]))
        if "tracks" not in cut:
            _point_at_audio(utterance, cut, cut["supervisions"][0], cut["channel"])
    utterance.feature_file = (cut.get("features") or {}).get("storage_path")
