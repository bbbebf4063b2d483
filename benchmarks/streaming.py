"""Time many streams that advance together, from samples to text, with a causal model of random weights.

python -m benchmarks.streaming [--fast] [--streams N --seconds S] [--model FOLDER]

The first and last tenths of the run are reported apart, to show that time and memory do not grow; try it with
`--streams 1 --seconds 3600`. The last line of output is JSON.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

from asr_recipe.model.folder import ModelFolder
from asr_recipe.recognizer import Recognizer
from benchmarks.decode import add_device_arguments, bias_blank, conditions, random_model, uses_bfloat16


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, help="default: 1,024 on a GPU, 16 on a CPU")
    parser.add_argument("--seconds", type=float, default=10.0, help="of audio in each stream (default: %(default)s)")
    parser.add_argument("--model", type=Path, help="a model folder, instead of Zipformer-M with random weights")
    parser.add_argument("--method", default="greedy")
    parser.add_argument("--chunk-size", type=int, default=16)
    parser.add_argument("--left-context", type=int, default=128)
    add_device_arguments(parser)
    args = parser.parse_args()

    folder = ModelFolder.load(args.model) if args.model else random_model(True)
    recognizer = Recognizer(folder, args.device)
    count, chunk_seconds = args.streams or (16 if args.device == "cpu" else 1024), args.chunk_size / 50
    packet, rng = round(chunk_seconds * recognizer.sample_rate), np.random.default_rng(0)
    noise = 0.1 * rng.standard_normal(100 * packet, np.float32)
    if not args.model:
        samples = torch.from_numpy(noise[: 15 * packet]).to(args.device)
        bias_blank(recognizer, recognizer.fbank(samples[None], samples.new_tensor([len(samples)]).long())[0])

    recognizer = Recognizer(folder, args.device, args.fast)  # now that the weights are final
    streams = [recognizer.stream(args.chunk_size, args.left_context, args.method) for _ in range(count)]
    times, memory, warm_up = [], [], 4  # one packet is less than a window; then the fast path rehearses and records
    with torch.autocast("cuda", torch.bfloat16, enabled=uses_bfloat16(args)):
        for _ in range(warm_up + max(1, round(args.seconds / chunk_seconds))):
            starts, start = rng.integers(len(noise) - packet, size=count).tolist(), time.perf_counter()
            for stream, first in zip(streams, starts):
                stream.feed(noise[first : first + packet])
            results = recognizer.advance(streams)
            times.append(time.perf_counter() - start)
            memory.append(peak_megabytes())
    times, memory = times[warm_up:], memory[warm_up:]
    tenth = max(1, len(times) // 10)
    report = {
        "streams": count,
        "audio_seconds_per_second": round(count * chunk_seconds / statistics.mean(times), 1),
        "step_ms": [round(1000 * statistics.median(part), 1) for part in (times[:tenth], times[-tenth:])],
        "peak_host_mb": [round(memory[tenth - 1]), round(memory[-1])],
        "tokens_per_second": round(statistics.mean(len(r.token_ids) / r.duration for r in results), 1),
    }
    print(json.dumps(conditions(args) | report))


if __name__ == "__main__":
    main()
