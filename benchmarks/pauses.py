"""Words lost after a pause: stream pairs of utterances with silence or noise between them, and count the deletions.

    python -m benchmarks.pauses MANIFEST MODEL... [--pairs 20] [--seconds 3 10 60]

MANIFEST is a test set that stage 1 wrote, and each MODEL a causal model folder. A pause's cell has the change in
deletions with two standard errors, and in brackets the change in all errors.

A pause is stretched to whole chunks from the start, so that the second utterance falls into chunks as it does alone:
for a weak model, that by itself moves the count as much as a pause does. The clips alone are scored in pairs too,
since a word added to one and a word lost from the next then count as one error.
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


def errors(recognizer: Recognizer, texts: list[str], audio: list[np.ndarray]) -> np.ndarray:
    """[pairs, 2]: deletions, and all errors. `audio` has a clip for each text, or one for each pair of texts."""
    streams = [recognizer.stream() for _ in audio]
    for stream, samples in zip(streams, audio):
        stream.feed(samples)
        stream.close()
    heard = [result.text for result in recognizer.advance(streams)]
    references, hypotheses = (
        {str(i): " ".join(pair) for i, pair in enumerate(np.reshape(each, (len(texts) // 2, -1)))}
        for each in (texts, heard)
    )
    scored = score(references, hypotheses, recognizer.tokenizer.policy)
    return np.array([(detail.deletions, detail.errors) for detail in scored.details])


def deletions_by_pause(recognizer: Recognizer, manifest: Path, pairs: int, pauses: list[int]) -> dict[str, object]:
    cuts, rate = list(itertools.islice(read_cuts(manifest), 2 * pairs)), recognizer.sample_rate
    cuts = cuts[: len(cuts) // 2 * 2]
    texts, clips = [cut.supervisions[0].text for cut in cuts], [load_samples(cut, rate) for cut in cuts]
    alone, chunk = errors(recognizer, texts, clips), round(CHUNK_SECONDS * rate)
    counts = {"words": len(" ".join(texts).split()), "alone": "{} ({})".format(*alone.sum(0))}
    for (kind, level), seconds in itertools.product((("silence", 0), ("noise", NOISE_LEVEL)), pauses):
        noise = np.random.default_rng(0).normal(0, level, seconds * rate + chunk).astype(np.float32)
        joined = [
            np.concatenate([first, noise[: seconds * rate + -(len(first) + seconds * rate) % chunk], second])
            for first, second in zip(clips[::2], clips[1::2])
        ]
        more = errors(recognizer, texts, joined) - alone
        chance = 2 * more[:, 0].std() * len(more) ** 0.5
        counts[f"{seconds} s of {kind}"] = f"{more[:, 0].sum():+} ± {chance:.0f} ({more[:, 1].sum():+})"
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--seconds", type=int, nargs="*", default=[3, 10, 60], help="of the pauses")
    args = parser.parse_args()
    rows = {
        model: deletions_by_pause(Recognizer.load(model), args.manifest, args.pairs, args.seconds)
        for model in args.models
    }
    header = ["Deletions", *rows[args.models[0]]]
    for cells in header, ["---"] * len(header), *([model, *counts.values()] for model, counts in rows.items()):
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
