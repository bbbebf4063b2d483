"""What each of recipe=custom's defaults gives: the same run with one change at a time, as a Markdown table.

    python -m benchmarks.ingredients corpus.train=TRAIN corpus.test=TEST work_dir=OUT [key=value ...]

The runs share one process, so they are compiled once. Those that are done already are not repeated.
"""

import argparse
import re

from asr_recipe.config import parse_overrides
from asr_recipe.files import read_json
from asr_recipe.stages import Recipe

VARIANTS = {
    "The defaults": "",
    "With CR-CTC": "loss.consistency_weight=0.2",
    "Word pieces": "vocab.kind=bpe",
    "Any number of tokens a frame": "loss.rnnt_type=regular",
    "ScaledAdam alone": "train.optimiser=scaled_adam",
    "A light CTC head": "loss.ctc_weight=0.2",
    "Raw features": "model.normalise_features=false",
    "icefall's schedule": "schedule.kind=eden schedule.lr=0.045",
    "icefall's SpecAugment": "augment.time_warp=80 augment.frequency_mask_width=27 augment.time_mask_fraction=0.15",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+", help="settings of the recipe, for every run")
    overrides = parse_overrides(parser.parse_args().overrides)
    common = {"recipe": "custom", "work_dir": "work/ingredients"} | overrides
    print("| Run | Settings | Dev WER, % | Test WER, % | Test WER of the CTC head, % |\n|---|---|---|---|---|")
    for name, settings in VARIANTS.items():
        folder = f"{common['work_dir']}/{re.sub('[^a-z]+', '-', name.lower())}"
        recipe = Recipe(common | parse_overrides(settings.split()) | {"exp_dir": folder})
        recipe.prepare(range(7))
        recipe.experiment(range(7))
        results = read_json(recipe.exp / "results.json")
        scores = results["dev"]["greedy"], results["test"]["greedy"], results["test"]["ctc_greedy"]
        cells = [name, settings and f"`{settings}`", *(f"{score['wer']:.1f}" for score in scores)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
