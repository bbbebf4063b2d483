"""Results as lines of JSON, subtitles and time-marked words."""

import json
from dataclasses import asdict
from typing import Any

from asr_recipe.inference.result import Result, Word
from asr_recipe.text.policy import join_words

CUE_CHARACTERS, CUE_SECONDS, CUE_GAP = 42, 5.0, 0.6  # a subtitle ends before it passes any of these


def as_jsonl(result: Result, name: str, audio: str) -> str:
    record: dict[str, Any] = {
        "id": name,
        "audio": audio,
        "text": result.text,
        "words": [asdict(word) | {"confidence": round(word.confidence, 3)} for word in result.words],
    }
    if len(result.alternatives) > 1:
        record["alternatives"] = [{"text": each.text, "score": round(each.score, 3)} for each in result.alternatives]
    return json.dumps(record, ensure_ascii=False) + "\n"


def as_ctm(result: Result, name: str, channel: int | None) -> str:
    """NIST's format, which counts channels from 1 and has no way to quote a space in a name."""
    prefix = f"{'_'.join(name.split())} {(channel or 0) + 1}"
    return "".join(f"{prefix} {w.start:.3f} {w.end - w.start:.3f} {w.text} {w.confidence:.3f}\n" for w in result.words)


def as_srt(result: Result) -> str:
    cues: list[list[Word]] = []
    for word in result.words:
        if (
            cues
            and word.start - cues[-1][-1].end <= CUE_GAP
            and word.end - cues[-1][0].start <= CUE_SECONDS
            and len(_text([*cues[-1], word])) <= CUE_CHARACTERS
        ):
            cues[-1].append(word)
        else:
            cues.append([word])
    return "".join(
        f"{number}\n{_clock(cue[0].start)} --> {_clock(cue[-1].end)}\n{_text(cue)}\n\n"
        for number, cue in enumerate(cues, 1)
    )


def _text(words: list[Word]) -> str:
    return join_words(word.text for word in words)


def _clock(seconds: float) -> str:
    total = round(seconds * 1000)
    return f"{total // 3_600_000:02}:{total // 60_000 % 60:02}:{total // 1000 % 60:02},{total % 1000:03}"
