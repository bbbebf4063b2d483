"""Time and peak memory of every command and public function, on a small input, a large one and ten times that.

    asr-recipe run model.causal=true exp_dir=work/demo/streaming
    python -m benchmarks.commands work/demo/streaming/model [--only transcribe score] [--sizes small large]

MODEL is a causal model folder. The inputs are made from the demo corpus. Each cell is a new process: a command's time
includes its start-up, and a function's does not. Memory is that of the largest process.
"""

import argparse
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

from asr_recipe.config import load_config
from asr_recipe.data.corpora.demo import unpack_demo
from asr_recipe.export.icefall import export_icefall
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.folder import ModelFolder
from asr_recipe.search.ngram import train_ngram

SIZES = ("small", "large", "tenfold")
# A child's peak memory starts from its parent's, so a small process stands between.
LAUNCHER = """import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print([time.perf_counter() - start, used.ru_utime + used.ru_stime, peak])
sys.exit(status)"""
TIMED = """import pathlib, time, torch, asr_recipe.loss as k2
from asr_recipe import Recognizer
from asr_recipe.audio import read_audio
{setup}
wall, cpu = time.perf_counter(), time.process_time()
{statement}
print([time.perf_counter() - wall, time.process_time() - cpu])"""
LOSS_INPUTS = """am, lm = (torch.randn({0}, length, 500, requires_grad=True) for length in (250, 51))
symbols, boundary = torch.randint(1, 500, ({0}, 50)), torch.tensor([[0, 0, 50, 250]] * {0})
k2.rnnt_loss_simple(lm[:1, :2], am[:1, :2], symbols[:1, :1], 0).backward()  # the first call imports"""
LOSSES = {
    "`rnnt_loss_smoothed` to `rnnt_loss_pruned`": """
simple, occupancies = k2.rnnt_loss_smoothed(lm, am, symbols, 0, 0.25, 0.0, boundary, return_grad=True)
ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, 5)
(simple + k2.rnnt_loss_pruned(torch.add(*k2.do_rnnt_pruning(am, lm, ranges)), symbols, ranges, 0)).backward()""",
    "`rnnt_loss`": "k2.rnnt_loss(am[:, :, None] + lm[:, None], symbols, 0).backward()",
    "`get_rnnt_logprobs`, `mutual_information_recursion`": """
k2.mutual_information_recursion(*k2.get_rnnt_logprobs(lm, am, symbols, 0)).sum().backward()""",
}


class Row(NamedTuple):
    name: str
    job: Callable[[Any], list]  # from an amount to Python's arguments
    amounts: tuple = ("",)  # one for each size
    unit: str = ""


class Inputs:
    """Each is made on first use."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.model, self.folder = model, folder
        unpack_demo("librispeech", folder)
        lines = [(file, line) for file in sorted(folder.rglob("*.trans.txt")) for line in file.read_text().splitlines()]
        self.demo = [(file.with_name(f"{line.split()[0]}.flac"), line.split(maxsplit=1)[1]) for file, line in lines]
        random.Random(0).shuffle(self.demo)
        for name in "clips", "recording", "texts", "preset", "biases":
            setattr(self, name, cache(getattr(self, name)))

    def utterances(self, minutes: float) -> Iterator[tuple[Path, str]]:
        for audio, text in itertools.cycle(self.demo):
            if minutes <= 0:
                return
            minutes -= soundfile.info(audio).duration / 60
            yield audio, text

    def clips(self, minutes: float, name: str = "test") -> Path:
        """A table beside its audio files."""
        (folder := self.folder / f"{name}-{minutes}").mkdir()
        rows = [
            f"{shutil.copy(audio, folder / f'{name}{i}.flac')}\t{text}"
            for i, (audio, text) in enumerate(self.utterances(minutes))
        ]
        return self._write(folder / "clips.tsv", ["audio\ttext", *rows])

    def recording(self, minutes: float) -> tuple[Path, Path]:
        """One audio file, and its transcript."""
        path, (files, texts) = self.folder / f"recording-{minutes}.wav", zip(*self.utterances(minutes))
        with soundfile.SoundFile(path, "w", soundfile.info(files[0]).samplerate, 1) as recording:
            for file in files:
                recording.write(soundfile.read(file)[0])
        return path, self._write(path.with_suffix(".txt"), texts)

    def texts(self, lines: int, words: int = 20) -> tuple[Path, Path, Path]:
        """Random sentences; the same with ids; and those with a tenth of the words changed."""
        rng, known = random.Random(0), sorted({word for _, text in self.demo for word in text.split()})
        said = [rng.choices(known, k=words) for _ in range(lines)]
        heard = [[word if rng.random() < 0.9 else rng.choice(known) for word in sentence] for sentence in said]
        with_ids = ([f"u{i} {' '.join(sentence)}" for i, sentence in enumerate(side)] for side in (said, heard))
        files = map(" ".join, said), *with_ids
        return tuple(self._write(self.folder / f"text-{lines}-{words}-{i}.txt", rows) for i, rows in enumerate(files))

    def biases(self) -> list:
        sentences, lm = self.texts(1000, 3)[0], self.folder / "lm.arpa"
        train_ngram(sentences.read_text().splitlines(), ModelFolder.load(self.model).tokenizer, 3, lm)
        return ["--hotwords", sentences, "--lm", lm]

    def preset(self, name: str) -> Path:
        """A model folder with random weights, and beside it the same for icefall."""
        source, path = ModelFolder.load(self.model), self.folder / name / "model"
        config = load_config({"recipe": "librispeech", "model": name, "model.encoder.front_end_channels": "[8,32,128]"})
        config.model.vocab_size = source.tokenizer.size
        folder = ModelFolder(AsrModel(config.model), source.tokenizer, source.sample_rate)
        folder.save(path)
        export_icefall(folder, path.with_name("icefall"))
        return path

    @staticmethod
    def _write(path: Path, lines: Any) -> Path:
        path.write_text("\n".join(lines), encoding="utf-8")
        return path


def rows(inputs: Inputs) -> Iterator[tuple[str, Row]]:
    """Each with its group. The rows of `run` build on each other."""
    model, preset, recording, texts = inputs.model, inputs.preset, inputs.recording, inputs.texts
    short, long = ((0.1, 0.5, 5), "min"), ((0.1, 2, 20), "min")
    presets = ("tiny", "xs", "m"), "(1M, 8M and 65M parameters)"

    def command(*words: Any) -> list:
        return ["-m", "asr_recipe", *words]

    def function(statement: str, setup: str = f"recognizer = Recognizer.load({str(model)!r})") -> list:
        return ["-c", TIMED.format(setup=setup, statement=statement)]

    def run(first: int, last: int) -> Callable[[float], list]:
        return lambda minutes: command(
            *("run", "--stage", first, "--stop-stage", last, "recipe=custom", "train.max_steps=10"),
            *(f"work_dir=work-{minutes}", f"corpus.train={inputs.clips(minutes, 'train')}"),
            *(f"corpus.dev={inputs.clips(minutes / 40, 'dev')}", f"corpus.test={inputs.clips(minutes / 10)}"),
        )

    yield "help", Row("`--help`", lambda _: command("--help"))
    yield "run", Row("`run`, stage 0 of the demo", lambda _: command("run", "--stop-stage", 0))
    for first, last, name in [
        *((stage, stage, f"stage {stage}") for stage in (1, 2, 3)),
        *((4, 4, "stage 4, for 10 steps"), (5, 6, "stages 5 and 6"), (0, 6, "again, with all done")),
    ]:
        yield "run", Row(f"`run`, {name}", run(first, last), (1, 5, 50), "min to train on, a tenth to test")

    for name, job, amounts in [
        ("`transcribe`, clips", lambda n: [inputs.clips(n).parent], long),
        ("`transcribe`, one recording", lambda n: [recording(n)[0]], long),
        ("`transcribe`, 1,000 `--hotwords` and `--lm`", lambda n: [recording(n)[0], *inputs.biases()], long),
        ("`transcribe --streaming`", lambda n: [recording(n)[0], "--streaming"], short),
    ]:
        yield "transcribe", Row(name, lambda n, job=job: command("transcribe", model, *job(n)), *amounts)
    yield "align", Row("`align`", lambda n: command("align", model, *recording(n)), *short)
    yield "score", Row("`score`", lambda n: command("score", *texts(n)[1:]), (10, 3000, 30000), "utterances")
    yield "score", Row("`score`, one line", lambda n: command("score", *texts(1, n)[1:]), (10, 1000, 10000), "words")
    sentences = (100, 2000, 20000), "sentences"
    yield "train-lm", Row("`train-lm`", lambda n: command("train-lm", model, texts(n)[0], "out.arpa"), *sentences)

    def import_icefall(name: str) -> list:
        folder = preset(name).with_name("icefall")
        files = folder / "pretrained.pt", "--tokenizer", folder / "tokens.txt", "--config", folder / "config.json"
        return command("import-icefall", *files, "--out", f"imported-{name}")

    yield "export", Row("`export`", lambda n: command("export", preset(n), f"onnx-{n}"), *presets)
    yield "icefall", Row("`import-icefall`", import_icefall, *presets)
    yield "icefall", Row("`export-icefall`", lambda n: command("export-icefall", preset(n), f"back-{n}"), *presets)

    yield "python", Row("`Recognizer.load`", lambda n: function(f"Recognizer.load('{preset(n)}')", ""), *presets)
    streamed = """stream, samples = recognizer.stream(), read_audio('{}', recognizer.sample_rate)
for packet in torch.tensor(samples).split(recognizer.sample_rate // 10): stream.accept(packet).text
stream.finish().text"""
    for name, statement, amounts in [
        ("`.transcribe`", "recognizer.transcribe(['{}'])[0].words", long),
        ("`.stream`, reading `.text` every 0.1 s", streamed, short),
        ("`.align`", "recognizer.align('{}', pathlib.Path('{}').read_text()).words", short),
    ]:
        yield "python", Row(name, lambda n, code=statement: function(code.format(*recording(n))), *amounts)
    for name, statement in LOSSES.items():
        batches = (1, 2, 20), "x 250 frames, 50 tokens, 500 symbols"
        yield "loss", Row(name, lambda n, code=statement: function(code, LOSS_INPUTS.format(n)), *batches)


def measure(arguments: list, folder: Path, cpu_time: bool) -> str:
    words = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(words[4:])}\n{result.stderr[-2000:]}")
    lines = result.stdout.splitlines()
    seconds = json.loads(lines[-2 if arguments[0] == "-c" else -1])[cpu_time]
    return f"{seconds:.{2 if seconds < 1 else 1}f} s, {json.loads(lines[-1])[2] / 1e9:.2f} GB"


def main() -> None:
    groups = ["help", "run", "transcribe", "align", "score", "train-lm", "export", "icefall", "python", "loss"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="these groups of rows")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, help="these columns")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    args = parser.parse_args()

    print("| | Inputs | Small | Large | Ten times that |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for row in (row for group, row in rows(Inputs(args.model.resolve(), Path(name))) if group in args.only):
            cells = [
                measure(row.job(amount), Path(name), args.cpu_time) if amount is not None and size in args.sizes else ""
                for size, amount in itertools.zip_longest(SIZES, row.amounts)
            ]
            print(f"| {row.name} | {', '.join(map(str, row.amounts))} {row.unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
