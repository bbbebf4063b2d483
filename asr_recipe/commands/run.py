"""asr-recipe run."""

import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from asr_recipe.errors import Interrupted, UserError, require

LAST_STAGE = 7
EPILOG = """stages:
  0 fetch the corpus   1 manifests   2 features   3 vocabulary
  4 train or resume    5 average     6 decode and score   7 export ONNX

examples:
  asr-recipe run                                                  the English demo; needs no network
  asr-recipe run recipe=librispeech corpus.root=/data/LibriSpeech --nproc 8
  asr-recipe run recipe=custom corpus.train=train.tsv corpus.test=test.tsv model.causal=true work_dir=out"""


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = EPILOG, RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, and recipe=, model= or vocab=")
    parser.add_argument("--stage", type=int, default=0, help="the first stage to run (default: 0)")
    parser.add_argument("--stop-stage", type=int, default=LAST_STAGE, help="the last stage to run (default: 7)")
    parser.add_argument("--nproc", type=int, default=1, help="processes for stages 4 to 7, one for each GPU")
    parser.add_argument("--multirun", "-m", action="store_true", help="an experiment for each value of key=a,b,c")
    parser.add_argument("--config-dir", type=Path, help="a folder with your own recipe/, model/ and vocab/ files")
    parser.add_argument("--show-config", action="store_true", help="print every setting, and run nothing")


def run(args: Namespace) -> int:
    require(
        0 <= args.stage <= args.stop_stage and args.stage <= LAST_STAGE,
        f"--stage {args.stage} --stop-stage {args.stop_stage}: the stages go from 0 to {LAST_STAGE}",
    )
    require(args.nproc > 0, f"--nproc {args.nproc} must be above 0")
    require(not args.config_dir or args.config_dir.is_dir(), f"--config-dir {args.config_dir}: no such folder")
    require(
        "RANK" not in os.environ or not (args.nproc > 1 or args.multirun), "torchrun takes no --nproc or --multirun"
    )

    from asr_recipe.config import load_config, parse_overrides
    from asr_recipe.sweep import expand, ranking

    overrides = parse_overrides(args.overrides)
    if not args.multirun:
        return _run_one(args, overrides)

    # Every job's settings are checked before the first one starts.
    jobs = {name: overrides | swept for name, swept in expand(overrides).items()}
    experiments = {name: load_config(job, args.config_dir).exp / name for name, job in jobs.items()}
    failed = []
    for name, job in jobs.items():
        print(f"==== {name}", file=sys.stderr)
        try:
            status = _run_one(args, job | {"exp_dir": str(experiments[name])})
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
        if status == Interrupted.status:
            return status
        failed += [name] * (status != 0)
    if args.stop_stage >= 6 and not args.show_config:
        print(ranking(experiments, failed))
    return int(bool(failed))


def _run_one(args: Namespace, overrides: dict[str, str]) -> int:
    from asr_recipe.config import to_yaml
    from asr_recipe.launch import launch
    from asr_recipe.stages import FIRST_EXPERIMENT_STAGE, Recipe
    from asr_recipe.train.world import check_device

    recipe, stages = Recipe(overrides, args.config_dir), range(args.stage, args.stop_stage + 1)
    if args.show_config:
        if recipe.choices.are_pending:
            print("# Stage 3 fits the model, vocabulary, loss.rnnt_type, run length, step, learning rate and masking")
            print("# to the data, unless you set them. exp/config.yaml then has the result.")
        print(to_yaml(recipe.config), end="")
        return 0
    if stages.stop > FIRST_EXPERIMENT_STAGE:
        check_device(recipe.config.train.device, args.nproc)
    recipe.prepare(stages)
    if args.nproc == 1 or stages.stop <= FIRST_EXPERIMENT_STAGE:
        recipe.experiment(stages)
        return 0
    flags = ["--stage", str(max(args.stage, FIRST_EXPERIMENT_STAGE)), "--stop-stage", str(args.stop_stage)]
    flags += ["--config-dir", str(args.config_dir)] if args.config_dir else []
    return launch(["run", *flags, *map("=".join, overrides.items())], args.nproc)
