"""Compare finished experiments of different model families, as a Markdown table.

    python -m benchmarks.families EXP... --audio AUDIO... [--set test] [--threads 1]

WER comes from each results.json, and training time from the last checkpoint. Speed is measured on AUDIO, in audio
seconds per second from the best of the repeats, with features timed and without loading or reading. Joiner steps are
the mean for an utterance, and count each hypothesis of a beam.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from asr_recipe.audio import read_audio
from asr_recipe.files import read_json
from asr_recipe.inference.decoder import Decoder
from asr_recipe.model.config import ModelConfig
from asr_recipe.recognizer import Recognizer
from asr_recipe.search.options import METHODS, DecodeOptions
from asr_recipe.train.checkpoints import latest_checkpoint

COLUMNS = "Experiment", "Heads", "Method", "WER, %", "Training, min", "Decoding, audio s/s", "Joiner steps"


def heads(config: ModelConfig) -> str:
    present = {"TDT" if config.durations else "transducer": config.transducer, "CTC": config.ctc}
    return " + ".join(name for name, there in (present | {"attention": config.attention_decoder}).items() if there)


def rows(exp: Path, test_set: str, audio: list[Path], device: str, repeats: int) -> Iterator[list[str]]:
    results, checkpoint = read_json(exp / "results.json"), latest_checkpoint(exp)
    if test_set not in results or not checkpoint:
        raise SystemExit(
            f"{exp} needs a checkpoint and results for --set {test_set}; its sets are {', '.join(results)}"
        )
    recognizer = Recognizer.load(exp / "model", device)
    clips = [read_audio(path, recognizer.sample_rate) for path in audio]
    durations = [len(clip) / recognizer.sample_rate for clip in clips]
    features = [
        recognizer.fbank(torch.tensor(clip, device=device)[None], torch.tensor([len(clip)], device=device))[0][0]
        for clip in clips
    ]
    for method in (method for method in METHODS if method in results[test_set]):
        decoder = Decoder(recognizer.model, recognizer.tokenizer, DecodeOptions(method))
        decoder.decode(features, [0] * len(clips), durations, [decoder.tail] * len(clips))  # also warms up
        steps = getattr(decoder.search.scorer, "evaluations", 0) / len(clips)
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            recognizer.transcribe(clips, method)
            times.append(time.perf_counter() - start)
        yield [
            *(exp.name, heads(recognizer.model.config), f"`{method}`", f"{results[test_set][method]['wer']:.2f}"),
            *(f"{checkpoint.progress.seconds / 60:.1f}", f"{sum(durations) / min(times):,.0f}", f"{steps:.1f}"),
        ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="+", type=Path, metavar="EXP")
    parser.add_argument("--audio", nargs="+", type=Path, required=True)
    parser.add_argument("--set", default="test", help="its name in results.json (default: %(default)s)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(arguments)
    torch.set_num_threads(args.threads)
    table = [row for exp in args.experiments for row in rows(exp, args.set, args.audio, args.device, args.repeats)]
    for row in COLUMNS, ["---"] * len(COLUMNS), *table:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
