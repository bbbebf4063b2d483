"""Words lost after a pause: stream pairs of utterances with silence or noise between them, and count the deletions.

    python -m benchmarks.pauses MANIFEST MODEL... [--pairs 20]

MANIFEST is a test set that stage 1 wrote, and each MODEL a causal model folder. Each cell has the deletions and, in
brackets, all errors. A pause is stretched to whole chunks from the start, so that the second utterance falls into
chunks as it does alone: for a weak model, that by itself moves the count as much as a pause does.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

from asr_recipe import Recognizer
from asr_recipe.data.cuts import load_samples
from asr_recipe.evaluate.scoring import score
from asr_recipe.evaluate.test_sets import read_cuts

NOISE_LEVEL = 0.003
CHUNK_SECONDS = 0.32


def deletions(recognizer: Recognizer, texts: list[str], audio: list[np.ndarray]) -> str:
    streams = [recognizer.stream() for _ in audio]
    for stream, samples in zip(streams, audio):
        stream.feed(samples)
        stream.close()
    heard = {str(i): result.text for i, result in enumerate(recognizer.advance(streams))}
    scored = score({str(i): text for i, text in enumerate(texts)}, heard, recognizer.tokenizer.policy)
    return f"{scored.deletions} ({sum(detail.errors for detail in scored.details)})"


def deletions_by_pause(recognizer: Recognizer, manifest: Path, pairs: int) -> dict[str, object]:
    cuts, rate = list(itertools.islice(read_cuts(manifest), 2 * pairs)), recognizer.sample_rate
    texts, clips = [cut.supervisions[0].text for cut in cuts], [load_samples(cut, rate) for cut in cuts]
    counts = {"words": len(" ".join(texts).split()), "alone": deletions(recognizer, texts, clips)}
    joined_texts = [f"{first} {second}" for first, second in zip(texts[::2], texts[1::2])]
    chunk = round(CHUNK_SECONDS * rate)
    for (kind, level), seconds in itertools.product((("silence", 0), ("noise", NOISE_LEVEL)), (3, 10, 60)):
        noise = np.random.default_rng(0).normal(0, level, seconds * rate + chunk).astype(np.float32)
        joined = [
            np.concatenate([first, noise[: seconds * rate + -(len(first) + seconds * rate) % chunk], second])
            for first, second in zip(clips[::2], clips[1::2])
        ]
        counts[f"{seconds} s of {kind}"] = deletions(recognizer, joined_texts, joined)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--pairs", type=int, default=20)
    args = parser.parse_args()
    rows = {model: deletions_by_pause(Recognizer.load(model), args.manifest, args.pairs) for model in args.models}
    header = ["Deletions", *rows[args.models[0]]]
    for cells in header, ["---"] * len(header), *([model, *counts.values()] for model, counts in rows.items()):
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
