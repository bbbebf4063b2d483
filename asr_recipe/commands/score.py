"""asr-recipe score."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_score_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", type=Path, help="Kaldi text, TSV, CSV, JSONL or trn")
    parser.add_argument("hypothesis", type=Path, help="the same, or what `transcribe` prints")
    parser.add_argument("--case", choices=["upper", "lower", "keep"], default="upper", help="keep counts case errors")
    parser.add_argument("--punctuation", choices=["remove", "keep"], default="remove")
    parser.add_argument("--json", action="store_true", help="print the figures as in results.json")


def score(args: Namespace) -> int:
    from asr_recipe.evaluate.transcripts import score_files
    from asr_recipe.text.policy import TextConfig

    result = score_files(args.reference, args.hypothesis, TextConfig(args.case, args.punctuation))
    print(json.dumps(result.as_dict()) if args.json else result.summary())
    return 0
