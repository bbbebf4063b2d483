"""The asr-recipe command."""

import argparse
import atexit
import gc
import logging
import os
import sys
from importlib import import_module

from asr_recipe import __version__
from asr_recipe.errors import Interrupted, UserError
from asr_recipe.host import share_cores_politely

# name: (module in asr_recipe.commands, summary)
COMMANDS = {
    "run": ("run", "prepare data, train, score and export: the recipe's stages"),
    "transcribe": ("transcribe", "turn audio into text with a model folder"),
    "align": ("transcribe", "find the time of each word of a known transcript"),
    "score": ("score", "rate any system's transcripts against references"),
    "train-lm": ("transcribe", "train an n-gram language model over a model's tokens"),
    "export": ("export", "write ONNX files for sherpa-onnx"),
    "import-icefall": ("export", "make a model folder from an icefall checkpoint"),
    "export-icefall": ("export", "write a model folder as a checkpoint that icefall loads"),
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="asr-recipe",
        description="Train, decode and ship Zipformer speech recognisers.",
        epilog="commands:\n" + "\n".join(f"  {name:16}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="%(prog)s COMMAND [--help] ...",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(arguments[:1] or ["--help"]).command

    module_name, summary = COMMANDS[name]
    module, function = import_module(f"asr_recipe.commands.{module_name}"), name.replace("-", "_")
    parser = argparse.ArgumentParser(prog=f"asr-recipe {name}", description=summary, allow_abbrev=False)
    getattr(module, f"add_{function}_arguments")(parser)
    options = parser.parse_intermixed_args(arguments[1:])

    share_cores_politely()
    atexit.register(gc.freeze)  # or Python's last collections walk all of PyTorch, a fifth of a short command's time
    _start_logging(timed=name == "run")
    try:
        return getattr(module, function)(options)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        logging.getLogger(__name__).info(interruption)
        return interruption.status
    except KeyboardInterrupt:
        return 130


def _start_logging(timed: bool) -> None:
    """To standard error, and from the first process only."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s" if timed else "%(message)s", "%H:%M:%S"))
    logger = logging.getLogger("asr_recipe")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
