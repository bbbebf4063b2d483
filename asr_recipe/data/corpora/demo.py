"""The synthetic corpora that ship in the package, unpacked into LibriSpeech's and AISHELL-1's layouts."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import soundfile

WORD_TIMES = "word_times.ctm"


def archive_path(name: str) -> Path:
    return Path(__file__).with_name(f"demo_{name}.tar")


def unpack_demo(name: str, folder: Path) -> None:
    """Fill `folder` with the corpus, and with the dev and test sets' word times as CTM."""
    with tarfile.open(archive_path(name)) as archive:
        members = {member.name: data.read() for member in archive if (data := archive.extractfile(member))}
    word_times = []
    for chapter, entry in enumerate(json.loads(gzip.decompress(members["index.json.gz"])), start=1):
        samples, rate = soundfile.read(io.BytesIO(members[entry["file"]]), dtype="float32")
        for number, utterance in enumerate(entry["utterances"]):
            audio, transcript = (
                folder / file for file in _files(name, entry["part"], entry["speaker"], chapter, number)
            )
            for file in audio, transcript:
                file.parent.mkdir(parents=True, exist_ok=True)
            clip, samples = samples[: utterance["samples"]], samples[utterance["samples"] :]
            soundfile.write(audio, clip, rate, "PCM_16")
            with transcript.open("a", encoding="utf-8") as lines:
                lines.write(f"{audio.stem} {utterance['text']}\n")
            word_times += [f"{audio.stem} 1 {a:.3f} {b - a:.3f} {word}\n" for word, a, b in utterance["words"]]
    (folder / WORD_TIMES).write_text("".join(word_times), encoding="utf-8")


def _files(name: str, part: str, speaker: int, chapter: int, number: int) -> tuple[str, str]:
    """Where the real corpus would keep an utterance's audio and its transcript."""
    if name == "librispeech":
        prefix = f"LibriSpeech/{part}/{speaker}/{chapter}/{speaker}-{chapter}"
        return f"{prefix}-{number:04}.flac", f"{prefix}.trans.txt"
    audio = f"data_aishell/wav/{part}/S{speaker:04}/BAC009S{speaker:04}W{chapter:02}{number:02}.wav"
    return audio, "data_aishell/transcript/aishell_transcript_v0.8.txt"
