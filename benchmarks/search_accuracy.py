"""Score each search on a test set: the methods, a language model, hotwords, and the set joined into one recording.

python -m benchmarks.search_accuracy MODEL TRAIN.tsv TEST.tsv

The tables have `audio` and `text` columns. The language model is trained on the first one's text. The hotwords are
the second one's words of five letters or more that the first never has. The last line of output is JSON.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np

from asr_recipe.audio import read_audio
from asr_recipe.evaluate.scoring import percent, score
from asr_recipe.inference.decoder import Decoder
from asr_recipe.recognizer import Recognizer
from asr_recipe.search.ngram import train_ngram


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def encode_each_batch_once() -> None:
    """Every run reads the same frames, and the encoder takes most of the time."""
    encode, frames = Decoder.encode, {}

    def remembered(decoder, features, tails):
        key = hash(tuple(row.cpu().numpy().tobytes() for row in features))
        if key not in frames:
            frames[key] = encode(decoder, features, tails)
        return frames[key]

    Decoder.encode = remembered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "train", "test":
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    recognizer, rows = Recognizer.load(args.model), read_table(args.test)
    policy, rate = recognizer.tokenizer.policy, recognizer.sample_rate
    training = [policy.normalise(row["text"]) for row in read_table(args.train)]
    texts = [policy.normalise(row["text"]) for row in rows]
    clips = [read_audio(args.test.parent / row["audio"], rate) for row in rows]
    listed = {word for text in texts for word in text.split() if len(word) >= 5} - set(" ".join(training).split())
    encode_each_batch_once()

    def rates(references: list[str], inputs: list[np.ndarray], **options: object) -> dict[str, float]:
        heard = [result.text for result in recognizer.transcribe(inputs, **options)]
        scored = score(*({str(i): text for i, text in enumerate(side)} for side in (references, heard)), policy)
        right = [said == word for detail in scored.details for said, word in detail.alignment() if said in listed]
        errors = sum(detail.errors for detail in scored.details) - right.count(False)
        figures = scored.wer, percent(sum(right), len(right)), percent(errors, scored.words - len(right))
        return dict(zip(("wer", "listed_recall", "other_wer"), (round(figure, 1) for figure in figures)))

    report = {}
    with tempfile.TemporaryDirectory() as scratch:
        lm, hotwords = Path(scratch, "4gram.arpa"), sorted(listed)
        train_ngram(training, recognizer.tokenizer, 4, lm)
        extras = {"": {}, " 8": {"beam": 8}, " + lm": {"lm": lm}, " + hotwords": {"hotwords": hotwords}}
        extras[" + hotwords, 0.7"] = {"hotwords": hotwords, "hotword_weight": 0.7}
        extras[" + both"] = {"lm": lm, "hotwords": hotwords}
        for head in ["", "ctc_"] if recognizer.model.config.ctc else [""]:
            report[f"{head}greedy"] = rates(texts, clips, method=f"{head}greedy")
            for name, options in extras.items():
                report[f"{head}beam{name}"] = rates(texts, clips, method=f"{head}beam", **options)
    whole = np.concatenate([part for clip in clips for part in (clip, np.zeros(rate, np.float32))])
    report["greedy, joined"] = rates([" ".join(texts)], [whole])
    for name, figures in report.items():
        print(f"{name:24}", *(f"{key} {value:5.1f} " for key, value in figures.items()))
    print(json.dumps({"hotwords": len(listed), "runs": report}))


if __name__ == "__main__":
    main()
