"""--multirun: one experiment for each combination of comma lists, over shared data, ranked on dev."""

import itertools
import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from asr_recipe.config import PATH_KEYS
from asr_recipe.errors import UserError
from asr_recipe.files import read_json


def expand(overrides: dict[str, str]) -> dict[str, dict[str, str]]:
    """The swept part of each job's overrides, under a name that can be a folder's. Paths are never swept."""
    axes: dict[str, list[str]] = {}
    for key, value in overrides.items():
        if key not in PATH_KEYS:
            try:
                parsed = OverridesParser.create().parse_override(f"{key}={value}")
                if parsed.is_sweep_override():
                    axes[key] = list(parsed.sweep_string_iterator())
            except HydraException as error:
                raise UserError(f"bad setting {key}={value}: {str(error).splitlines()[0]}") from error
    jobs = (dict(zip(axes, values)) for values in itertools.product(*axes.values()))
    return {re.sub(r"[^\w.,=+-]", "_", ",".join(map("=".join, job.items()))) or "default": job for job in jobs}


def ranking(experiments: dict[str, Path], failed: list[str]) -> str:
    """A table of greedy WERs, best first by the mean over the dev sets."""
    results = {name: read_json(exp / "results.json") for name, exp in experiments.items() if name not in failed}
    sets = sorted({test_set for result in results.values() for test_set in result}, key=lambda s: ("dev" not in s, s))

    def dev_wer(name: str) -> float:
        rates = [methods["greedy"]["wer"] for test_set, methods in results[name].items() if "dev" in test_set]
        return sum(rates) / max(len(rates), 1)

    width = max(map(len, [*experiments, "greedy WER %"]))
    lines = [f"{'greedy WER %':{width}}" + "".join(f"{test_set:>12}" for test_set in sets)]
    for name in sorted(results, key=dev_wer):
        cells = (f"{results[name][s]['greedy']['wer']:.2f}" if s in results[name] else "-" for s in sets)
        lines.append(f"{name:{width}}" + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join([*lines, *(f"{name:{width}}{'failed':>12}" for name in failed)])
