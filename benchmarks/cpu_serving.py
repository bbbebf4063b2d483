"""CPU speed of our recognizer beside sherpa-onnx on our export of the same model, with the same threads.

    python -m benchmarks.cpu_serving MODEL... --audio AUDIO... [--threads 1]

A model that is not causal is timed offline; a causal one streaming, in 100 ms packets at chunk 16 and left context 128.
Both sides take one clip at a time, with greedy search; "ours, all at once" hands `transcribe` every clip in one call.
Features are timed; loading, reading audio and a first clip are not. Speeds are audio seconds per second, from the best
of the repeats. The last line is JSON.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx
import torch

from asr_recipe.audio import read_audio
from asr_recipe.export.onnx import export_onnx
from asr_recipe.model.folder import ModelFolder
from asr_recipe.recognizer import Recognizer

PACKET_SECONDS = 0.1
TAIL_SECONDS = 0.75  # sherpa-onnx needs silence to flush a stream; ours pads by itself

Clips = list[np.ndarray]


def packets(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    size = round(PACKET_SECONDS * rate)
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def ours_offline(recognizer: Recognizer, clips: Clips) -> list[str]:
    return [recognizer.transcribe([clip])[0].text for clip in clips]


def ours_at_once(recognizer: Recognizer, clips: Clips) -> list[str]:
    return [result.text for result in recognizer.transcribe(clips)]


def ours_streaming(recognizer: Recognizer, clips: Clips) -> list[str]:
    texts = []
    for clip in clips:
        stream = recognizer.stream()
        for packet in packets(clip, recognizer.sample_rate):
            stream.accept(packet)
        texts.append(stream.finish().text)
    return texts


def sherpa_offline(recognizer: Any, rate: int, clips: Clips) -> list[str]:
    texts = []
    for clip in clips:
        stream = recognizer.create_stream()
        stream.accept_waveform(rate, clip)
        recognizer.decode_stream(stream)
        texts.append(stream.result.text)
    return texts


def sherpa_streaming(recognizer: Any, rate: int, clips: Clips) -> list[str]:
    texts = []
    for clip in clips:
        stream = recognizer.create_stream()
        for packet in packets(np.pad(clip, (0, round(TAIL_SECONDS * rate))), rate):
            stream.accept_waveform(rate, packet)
            while recognizer.is_ready(stream):
                recognizer.decode_stream(stream)
            text = recognizer.get_result(stream)
        texts.append(text)
    return texts


def contenders(folder: ModelFolder, threads: int) -> dict[str, Callable[[Clips], list[str]]]:
    causal, rate, ours = folder.model.config.causal, folder.sample_rate, Recognizer(folder, "cpu")
    runs = {"ours": partial(ours_streaming if causal else ours_offline, ours)}
    runs["ours, all at once"] = partial(ours_at_once, ours)
    kind = sherpa_onnx.OnlineRecognizer if causal else sherpa_onnx.OfflineRecognizer
    with tempfile.TemporaryDirectory() as scratch:
        export_onnx(folder, Path(scratch))
        for name, suffix in ("sherpa-onnx", "onnx"), ("sherpa-onnx int8", "int8.onnx"):
            files = {part: f"{scratch}/{part}.{suffix}" for part in ("encoder", "decoder", "joiner")}
            sherpa = kind.from_transducer(
                **files, tokens=f"{scratch}/tokens.txt", sample_rate=rate, num_threads=threads
            )
            runs[name] = partial(sherpa_streaming if causal else sherpa_offline, sherpa, rate)
    return dict(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help="folders of transducer models")
    parser.add_argument("--audio", type=Path, nargs="+", required=True, help="clips of up to 30 s")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    rows = []
    for path in args.models:
        folder = ModelFolder.load(path)
        clips = [read_audio(file, folder.sample_rate) for file in args.audio]
        form = "streaming" if folder.model.config.causal else "offline"
        audio_seconds, speeds, words = sum(map(len, clips)) / folder.sample_rate, {}, []
        for name, run in contenders(folder, args.threads).items():
            run(clips[:1])
            seconds = []
            for _ in range(args.repeats):
                start = time.perf_counter()
                texts = run(clips)
                seconds.append(time.perf_counter() - start)
            words.append([text.split() for text in texts])
            speeds[name], same = (
                round(audio_seconds / min(seconds), 1),
                sum(a == b for a, b in zip(words[0], words[-1])),
            )
            print(f"{path.name} {form}, {name}: {speeds[name]}x real time; {same} of {len(clips)} texts equal ours")
        rows.append({"model": path.name, "form": form, "audio_seconds": round(audio_seconds, 1), "speeds": speeds})
    print(json.dumps({"threads": args.threads, "results": rows}))


if __name__ == "__main__":
    main()
