"""The commands that carry models to and from other toolkits."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

log = logging.getLogger(__name__)


def add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    parser.add_argument("--chunk-size", type=int, metavar="N", help="for a causal model, in 20 ms frames (default 16)")
    parser.add_argument("--left-context", type=int, metavar="N", help="a multiple of the chunk size (default 128)")


def export(args: Namespace) -> int:
    from dataclasses import replace

    from asr_recipe.export.onnx import DEFAULT_CHUNKING, export_onnx
    from asr_recipe.model.folder import ModelFolder

    options = {"size": args.chunk_size, "left_context": args.left_context}
    given = {name: value for name, value in options.items() if value is not None}
    export_onnx(ModelFolder.load(args.model), args.out, replace(DEFAULT_CHUNKING, **given) if given else None)
    return 0


def add_import_icefall_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a .pt file, or an experiment folder")
    add("--tokenizer", type=Path, required=True, metavar="FILE", help="the model's bpe.model or tokens.txt")
    add("--out", type=Path, required=True, metavar="MODEL", help="the model folder to write")
    add("--config", type=Path, metavar="FILE", help="JSON with icefall's options, for what the checkpoint cannot tell")
    add("--epoch", type=int, metavar="N", help="for an experiment folder: the last epoch to average")
    add("--avg", type=int, metavar="N", help="for an experiment folder: how many epochs to average")
    add("--sample-rate", type=int, default=16000, metavar="HZ", help="of the training audio (default 16000)")


def import_icefall(args: Namespace) -> int:
    from asr_recipe.export import icefall

    folder = icefall.import_icefall(
        args.checkpoint, args.tokenizer, args.config, args.epoch, args.avg, args.sample_rate
    )
    folder.save(args.out)
    log.info(f"Wrote {args.out}")
    return 0


def add_export_icefall_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder, for pretrained.pt and the tokenizer")


def export_icefall(args: Namespace) -> int:
    from asr_recipe.export import icefall
    from asr_recipe.model.folder import ModelFolder

    flags = icefall.export_icefall(ModelFolder.load(args.model), args.out)
    log.info(f"Wrote {args.out}. Give icefall's scripts these flags:")
    print(flags)
    return 0
