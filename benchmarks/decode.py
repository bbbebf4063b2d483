"""Time decoding from features to text, with a model of random weights that emits on one frame in five.

python -m benchmarks.decode [--fast] [--batches FILE --workload NAME]

FILE maps workload names to batches, each a list of [frames, tokens]. The last line of output is JSON.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.heads import BLANK
from asr_recipe.recognizer import Recognizer
from asr_recipe.search.ngram import train_ngram
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
WORDS = [first + second for first in LETTERS for second in LETTERS][:497]  # each is a piece
EMITTING_SHARE = 0.2


def random_model(causal: bool) -> ModelFolder:
    """Zipformer-M with 500 pieces."""
    torch.manual_seed(0)
    tokenizer = Tokenizer(["<blk>", "<sos/eos>", "<unk>", *(f"▁{word}" for word in WORDS)], TextConfig(), None)
    return ModelFolder(AsrModel(ModelConfig(causal=causal)).requires_grad_(False), tokenizer, 16000)


def bias_blank(recognizer: Recognizer, features: torch.Tensor) -> None:
    """Find by bisection the blank's bias at which greedy search emits on the wanted share of these frames."""
    output, lengths = recognizer.model.joiner.output, torch.full((len(features),), features.shape[1])
    output.weight *= 20  # as sure of itself as a trained model; under flat probabilities a beam keeps only blanks
    frames, low, high = len(features) * recognizer.model.encoder.output_frames(features.shape[1]), -20.0, 60.0
    for _ in range(12):
        output.bias[BLANK] = middle = (low + high) / 2
        tokens = sum(len(result.token_ids) for result in recognizer.transcribe_features(features, lengths))
        low, high = (middle, high) if tokens > EMITTING_SHARE * frames else (low, middle)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    path = parser.add_mutually_exclusive_group()
    path.add_argument("--fast", action="store_true", help="take the GPU's fast path")
    path.add_argument("--float32", action="store_true", help="on a GPU, instead of a bfloat16 encoder")


def timed(work: Callable[[], object], args: argparse.Namespace) -> float:
    """Seconds, after warming up. The work must end by reading its results, which waits for the device."""
    with torch.autocast("cuda", torch.bfloat16, enabled=uses_bfloat16(args)):
        for _ in range(1 + 2 * args.fast):  # to compile, to record, and to take back the memory that recording frees
            work()
        start = time.perf_counter()
        work()
    return time.perf_counter() - start


def uses_bfloat16(args: argparse.Namespace) -> bool:
    return args.device.startswith("cuda") and not args.float32


def conditions(args: argparse.Namespace) -> dict[str, object]:
    name = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    encoder = "bf16" if uses_bfloat16(args) else "fp32"
    return {"device": name, "threads": torch.get_num_threads(), "encoder": encoder, "fast": args.fast}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=Path, help="default: lengths of 2 to 17 s, as in LibriSpeech")
    parser.add_argument("--workload", default="librispeech_1000s")
    parser.add_argument("--seconds", type=float, help="of audio to decode (default: 16,000 on a GPU, 100 on a CPU)")
    add_device_arguments(parser)
    args = parser.parse_args()

    rng, folder = random.Random(0), random_model(False)
    if args.batches:
        counts = [frames for batch in json.loads(args.batches.read_bytes())[args.workload] for frames, _ in batch]
    else:
        counts = [int(rng.triangular(200, 1700, 1500)) for _ in range(10_000)]
    lengths = torch.tensor(counts)
    wanted = FRAMES_PER_SECOND * (args.seconds or (100 if args.device == "cpu" else 16_000))
    lengths = lengths[lengths.cumsum(0) - lengths < wanted]
    features = torch.randn(len(lengths), int(lengths.max()), NUM_BINS, device=args.device)
    seconds = int(lengths.sum()) / FRAMES_PER_SECOND
    bias_blank(Recognizer(folder, args.device), features[:1, :600])
    recognizer = Recognizer(folder, args.device, args.fast)

    def decode(texts: list[str], **options: object) -> None:
        texts[:] = [result.text for result in recognizer.transcribe_features(features, lengths, **options)]

    speeds, texts = {}, [""]
    with tempfile.TemporaryDirectory() as scratch:
        lm, zipf = Path(scratch, "3gram.arpa"), [1 / rank for rank in range(1, len(WORDS) + 1)]
        train_ngram((" ".join(rng.choices(WORDS, zipf, k=30)) for _ in range(5000)), recognizer.tokenizer, 3, lm)
        hotwords = [" ".join(rng.choices(WORDS, k=rng.randint(2, 8))) for _ in range(1000)]
        biases = {"hotwords": hotwords, "lm": lm, "lm_bonus": 1.0}  # random tokens cost more than the default pays back
        runs = {"greedy": {}, "beam4": {"beam": 4}, "beam4_hotwords_lm": {"beam": 4, **biases}}
        for name, options in runs.items():
            speeds[name] = round(seconds / timed(partial(decode, texts, **options), args), 1)
            rate = sum(len(text.split()) for text in texts) / seconds
            print(f"{name:18} {speeds[name]:10,.1f} audio seconds a second, {rate:.1f} tokens in each", flush=True)
    print(json.dumps({**conditions(args), "audio_seconds": seconds, "audio_seconds_per_second": speeds}))


if __name__ == "__main__":
    main()
