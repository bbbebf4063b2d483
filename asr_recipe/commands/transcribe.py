"""The transcribe, align and train-lm commands. Imports wait until a command runs, so that --help is quick."""

import os
import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asr_recipe.errors import UserError, require

if TYPE_CHECKING:
    from asr_recipe.inference.result import Result
    from asr_recipe.recognizer import Recognizer

STDIN = "-"
TEXT_SUFFIXES = (".txt", ".lab", ".text", ".trn", ".tsv", ".srt")
FORMATS = ("text", "jsonl", "srt", "ctm")
# The fields of DecodeOptions, as (type, placeholder, help).
OPTIONS = {
    "method": (str, "NAME", "greedy, beam, ctc_greedy, ctc_beam or rescore (default: greedy, or beam if needed)"),
    "beam": (int, "N", "hypotheses to keep (default: 4, or 8 with hotwords)"),
    "nbest": (int, "N", "hypotheses to list, with --format jsonl"),
    "hotwords": (str, "FILE", "phrases to favour, one on each line"),
    "hotword_weight": (float, "X", "reward for each token of a phrase (default: 1)"),
    "lm": (str, "FILE.arpa", "n-gram model over the model's pieces; see train-lm"),
    "lm_weight": (float, "X", "its weight (default: 0.15, or 0.5 with CTC)"),
    "lm_bonus": (float, "X", "reward for each token, against its cost (default: 4 times the weight)"),
    "rescore_weight": (float, "X", "of the attention decoder, beside 1 for the first pass (default: 0.5)"),
    "blank_penalty": (float, "X", "above 0 gives fewer deletions and more insertions (default: 0)"),
    "max_symbols_per_frame": (int, "N", "for greedy search (default: 1)"),
    "chunk_size": (int, "N", "of a causal model, in 20 ms frames; -1 is full context (default: 16)"),
    "left_context": (int, "N", "of a causal model, in 20 ms frames (default: 128)"),
}


def add_transcribe_arguments(parser: ArgumentParser) -> None:
    _add_common_arguments(parser, "text")
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, folders, or - for raw 16-bit mono PCM")
    parser.add_argument("--rate", type=int, metavar="HZ", help="of the PCM on standard input (default: the model's)")
    parser.add_argument("--streaming", action="store_true", help="decode chunk by chunk; partial results go to stderr")
    parser.add_argument("--endpointing", action="store_true", help="with --streaming, print a result at each pause")
    parser.add_argument("--fast", action="store_true", help="on a GPU: compile, and use bfloat16 and CUDA graphs")
    for name, (kind, placeholder, summary) in OPTIONS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, metavar=placeholder, help=summary)


def transcribe(args: Namespace) -> int:
    paths = [path for given in args.audio for path in _audio_files(given)]
    require(args.format != "srt" or len(paths) == 1, f"--format srt takes one recording, not {len(paths)}")
    require(args.streaming or not args.endpointing, "--endpointing needs --streaming")
    require(args.format == "jsonl" or (args.nbest or 1) == 1, "--nbest needs --format jsonl")
    require(args.rate is None or (args.rate > 0 and STDIN in paths), "--rate must be above 0, and is for - only")
    from asr_recipe.recognizer import Recognizer

    recognizer = Recognizer.load(args.model, args.device, args.fast)
    options = {name: getattr(args, name) for name in OPTIONS}
    outcomes: Iterator[tuple[str, Result | UserError]]
    if args.streaming:
        outcomes = ((path, result) for path in paths for result in _streamed(recognizer, path, args, options))
    else:
        sources = (_source(path, recognizer, args) for path in paths)
        outcomes = zip(paths, recognizer.transcribe_each(sources, channel=args.channel, **options))
    stems, status = Counter(Path(path).stem for path in set(paths)), 0
    for path, outcome in outcomes:
        if isinstance(outcome, UserError):
            print(f"error: {outcome}", file=sys.stderr)
            status = 1
        else:
            name = Path(path).stem if stems[Path(path).stem] == 1 else path
            _print(outcome, path, name, args, labelled=len(paths) > 1 or paths != args.audio)
    return status


def add_align_arguments(parser: ArgumentParser) -> None:
    _add_common_arguments(parser, "ctm")
    parser.add_argument("audio", metavar="AUDIO", help="a recording of any length")
    parser.add_argument("text", metavar="TEXT", help="what is said in it: the words, or a text file")
    parser.add_argument("--head", choices=("transducer", "ctc"), help="default: the transducer, if the model has one")


def align(args: Namespace) -> int:
    from asr_recipe.files import read_text
    from asr_recipe.recognizer import Recognizer

    # Unlike Path.exists, this takes a transcript that is too long for a file's name.
    is_path = os.path.exists(args.text) or re.fullmatch(r"[!-~]*/[!-~]*", args.text)  # noqa: PTH110
    text = read_text(Path(args.text)) if is_path or args.text.lower().endswith(TEXT_SUFFIXES) else args.text
    result = Recognizer.load(args.model, args.device).align(args.audio, text, args.head, args.channel)
    _print(result, args.audio, Path(args.audio).stem, args, labelled=False)
    return 0


def add_train_lm_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="the model folder whose pieces it is for")
    parser.add_argument("text", metavar="TEXT", type=Path, help="a UTF-8 file with one sentence on each line")
    parser.add_argument("out", metavar="OUT", type=Path, help="the .arpa file to write")
    parser.add_argument("--order", type=int, default=4, metavar="N", help="from 2 to 5 (default: %(default)s)")


def train_lm(args: Namespace) -> int:
    require(
        args.out.suffix.lower() == ".arpa" or not args.out.exists(),
        f"{args.out}: exists and is not an .arpa file; choose another name",
    )
    from asr_recipe.files import read_text
    from asr_recipe.model.folder import ModelFolder
    from asr_recipe.search.ngram import train_ngram

    train_ngram(read_text(args.text).splitlines(), ModelFolder.load(args.model).tokenizer, args.order, args.out)
    print(f"wrote {args.out}; use it with: asr-recipe transcribe --lm", file=sys.stderr)
    return 0


def _add_common_arguments(parser: ArgumentParser, default_format: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder, such as exp/model")
    parser.add_argument("--format", choices=FORMATS, default=default_format, help="default: %(default)s")
    parser.add_argument("--channel", type=int, metavar="N", help="counted from 0 (default: the mean of all)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def _audio_files(given: str) -> list[str]:
    from asr_recipe.audio import AUDIO_SUFFIXES, UNREADABLE_SUFFIXES
    from asr_recipe.data.corpora.listing import files_under

    if not Path(given).is_dir():
        return [given]
    paths = sorted(map(Path, files_under(Path(given))), key=lambda path: not path.parent.is_symlink())
    found = {(path.parent.resolve(), path.name): path for path in paths}.values()  # once, under its own folder's name
    if others := [path for path in found if path.suffix.lower() in UNREADABLE_SUFFIXES]:
        print(f"warning: left out {len(others)} file(s) such as {others[0]}; convert them to FLAC", file=sys.stderr)
    files = sorted(str(path) for path in found if path.suffix.lower() in AUDIO_SUFFIXES)
    require(files, f"{given}: no audio files ({' '.join(sorted(AUDIO_SUFFIXES))}) in this folder")
    return files


def _source(path: str, recognizer: "Recognizer", args: Namespace) -> Any:
    from asr_recipe.inference.sources import pcm_blocks, resampled

    rate = recognizer.sample_rate
    return resampled(pcm_blocks(sys.stdin.buffer), args.rate or rate, rate) if path == STDIN else path


def _streamed(
    recognizer: "Recognizer", path: str, args: Namespace, options: dict[str, Any]
) -> Iterator["Result | UserError"]:
    """The final result, or each segment as it closes. Subtitles are numbered, so they wait for the end."""
    from asr_recipe.inference.sources import blocks_of

    by_segment = args.endpointing and args.format != "srt"
    stream, shown = recognizer.stream(endpointing=by_segment, **options), ""
    try:
        for block in blocks_of(_source(path, recognizer, args), recognizer.sample_rate, args.channel, seconds=0.1):
            stream.accept(block)
            if (partial := stream.open_segment.text) != shown:
                _show_partial(shown := partial)
            while stream.segments:
                yield stream.segments.pop(0)
    except UserError as error:
        yield error
    else:
        final = stream.finish()
        _show_partial("")
        yield from stream.segments if by_segment else [final]


def _show_partial(text: str) -> None:
    if sys.stderr.isatty():  # on one line that is rewritten; Chinese characters are two columns wide
        columns = (shutil.get_terminal_size().columns - 1) // (1 if text.isascii() else 2)
        print(f"\x1b[K{text[-columns:]}", end="\r", file=sys.stderr, flush=True)
    elif text:
        print(f"partial: {text}", file=sys.stderr, flush=True)


def _print(result: "Result", path: str, name: str, args: Namespace, labelled: bool) -> None:
    from asr_recipe.inference import formats

    if args.format == "jsonl":
        output = formats.as_jsonl(result, name, path)
    elif args.format == "ctm":
        output = formats.as_ctm(result, name, args.channel)
    elif args.format == "srt":
        output = formats.as_srt(result)
    else:
        output = f"{path}\t{result.text}\n" if labelled else f"{result.text}\n"
    print(output.encode(errors="backslashreplace").decode(), end="", flush=True)  # a file's name may not be UTF-8
