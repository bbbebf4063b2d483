"""Screened utterances as Lhotse cuts. They are written as plain JSON, which is far quicker than Lhotse's classes."""

import gzip
import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from asr_recipe.data.corpora.listing import DUPLICATE, AudioInfo, Utterance
from asr_recipe.data.cuts import UNREADABLE, Record
from asr_recipe.data.manifests.screening import UtteranceSet
from asr_recipe.progress import progress

NOISE_SECONDS = 10.0


def write_cuts(utterances: UtteranceSet, sample_rate: int, path: Path) -> tuple[str, str]:
    """Write the set's manifest. Returns a hash of it with the audio behind it, and one that leaves the paths out."""
    digest, content = hashlib.sha256(), hashlib.sha256()
    with gzip.open(path, "wb", compresslevel=3) as manifest:
        for utterance in filter(utterances.keeps, progress(utterances.utterances, f"Writing {path.name}")):
            info = utterance.info
            digest.update((info.digest if info else utterance.feature_state).encode())
            facts = utterance.id, utterance.text, utterance.start, utterance.duration, utterance.channel
            content.update(f"{facts}{info and info.digest}".encode())
            for piece in _noise_pieces(utterance) if utterances.role == "noise" else [utterance]:
                line = f"{piece.cut if _is_unchanged(piece) else json.dumps(_cut(piece, sample_rate))}\n".encode()
                manifest.write(line)
                digest.update(line)
    return digest.hexdigest(), content.hexdigest()


def _noise_pieces(clip: Utterance) -> Iterator[Utterance]:
    count = math.ceil(clip.duration / NOISE_SECONDS)
    length = clip.duration / count
    for index in range(count):
        yield replace(clip, id=f"{clip.id}.{index}", text=None, start=index * length, duration=length)


def _is_unchanged(utterance: Utterance) -> bool:
    """Whether `_cut` would only give back the cut that came with it, which is not worth parsing again."""
    cut = utterance.cut or ""
    has_its_files = utterance.feature_state and (utterance.info or '"recording"' not in cut)
    has_its_id = cut.startswith(f'{{"id": {json.dumps(utterance.id)},')
    return bool(has_its_files and has_its_id and not utterance.words and not utterance.problem)


def _cut(utterance: Utterance, sample_rate: int) -> Record:
    info = utterance.info
    if utterance.cut is None:
        cut = _span_of_file(utterance, info or AudioInfo(sample_rate, 1, round((utterance.end or 0) * sample_rate), ""))
    else:
        cut = json.loads(utterance.cut) | {"id": utterance.id}
        if info is None:
            cut.pop("recording", None)  # only the features were copied to this machine
        elif not utterance.feature_state:
            cut.pop("features", None)  # only the audio was
    if utterance.words and cut.get("supervisions"):
        cut["supervisions"][0]["alignment"] = {"word": utterance.words}
    if utterance.problem and utterance.problem[0] != DUPLICATE and "tracks" not in cut:
        cut["custom"] = {UNREADABLE: ": ".join(filter(None, utterance.problem))}
    return cut


def _span_of_file(utterance: Utterance, info: AudioInfo) -> Record:
    channels = list(range(info.channels))
    channel = channels if utterance.channel is None and info.channels > 1 else utterance.channel or 0
    audio = utterance.audio or ""
    recording = {
        "id": audio,
        "sources": [{"type": "file", "channels": channels, "source": audio}],
        "sampling_rate": info.sample_rate,
        "num_samples": info.frames,
        "duration": info.duration,
        "channel_ids": channels,
    }
    span = {"id": utterance.id, "duration": utterance.duration, "channel": channel}
    supervision = span | {"recording_id": audio, "start": 0.0, "text": utterance.text, "speaker": utterance.speaker}
    return span | {
        "start": utterance.start,
        "supervisions": [] if utterance.text is None else [supervision],
        "recording": recording,
        "type": "MultiCut" if isinstance(channel, list) else "MonoCut",
    }
