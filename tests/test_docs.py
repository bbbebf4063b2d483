"""The manual's examples, taken from the Markdown itself, and its links and settings.

Each page's blocks run in order in a folder of their own. Bash runs the `sh` blocks with an empty PATH and hands each
known program to `Programs`, so an unknown one fails. The `python` blocks share their variables, and a comment
`# prints ...` must hold. A model folder or audio file that a block names is made for it; `files` has the others.
"""

import io
import itertools
import json
import re
import runpy
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.distributed.run

from asr_recipe.cli import main
from asr_recipe.config import flatten, load_config
from asr_recipe.export.icefall import export_icefall
from asr_recipe.model.folder import ModelFolder
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.vocabulary import VocabConfig, train_tokenizer
from tests.export.models import random_folder, small_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/*/README.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SENTENCES = ["the quick brown fox jumps over the lazy dog", "语音识别"]
SAMPLES = np.random.default_rng(0).normal(0, 0.1, 24000).astype(np.float32)
OUTSIDE_PROGRAMS = ("source", "pip", "pytest", "arecord", "scontrol", "head")  # not ours to test: they do nothing
OUTSIDE_PACKAGES = ("transformers",)  # of a block that imports one, only our own imports run


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the examples take for granted. `xs` is a causal model with every head."""
    folder = tmp_path_factory.mktemp("docs")
    tokenizer = train_tokenizer(SENTENCES, VocabConfig("char"), TextConfig(), folder)
    attention = {"attention_decoder": True, "attention_layers": 1, "attention_feedforward_dim": 16}
    config = small_config(causal=True, ctc=True, encoder={"front_end_channels": [8, 32, 128]}, **attention)
    model = ModelFolder(random_folder(config, tokenizer.pieces).model, tokenizer, 16000)
    model.save(folder / "xs")

    export_icefall(model, folder / "data/lang_char")
    shutil.copytree(folder / "data/lang_char", folder / "data/lang_bpe_500")
    weights = torch.load(folder / "data/lang_char/pretrained.pt")["model"]
    for name, content in {
        "pretrained.pt": {"model": weights},
        "exp/pretrained.pt": {"model": weights},
        "zipformer/exp/epoch-21.pt": {"model_avg": weights, "batch_idx_train": 21, "average_period": 1},
        "zipformer/exp/epoch-30.pt": {"model_avg": weights, "batch_idx_train": 30, "average_period": 1},
    }.items():
        torch.save(content, with_parents(folder / name))

    for name in "calls/a.wav", "dev/a.wav":
        soundfile.write(with_parents(folder / name), SAMPLES, 16000)
    for name, lines in {
        "names.txt": ["Zipformer"],
        "sentences.txt": SENTENCES,
        "talk.txt": ["the fox"],
        "dev.tsv": ["audio\ttext", "dev/a.wav\tthe fox"],
    }.items():
        (folder / name).write_text("\n".join(lines), encoding="utf-8")
    assert main(["train-lm", *(str(folder / name) for name in ("xs", "sentences.txt", "lm.arpa"))]) == 0
    return folder


def variables():
    """Those that the Python examples take for granted."""
    rand = torch.rand
    audio = {"samples": SAMPLES, "packet": SAMPLES, "microphone": np.split(SAMPLES, 3)}
    callers = {"callers": ["ann", "bob"], "contacts": {"ann": ["Bob"], "bob": ["Ann"]}}
    scores = {"am": rand(1, 9, 5), "lm": rand(1, 7, 5), "symbols": torch.ones(1, 6, dtype=torch.int64)}
    joiner = {"encoder_proj": rand(1, 9, 4), "predictor_proj": rand(1, 7, 4), "output_layer": torch.nn.Linear(4, 5)}
    return audio | callers | scores | joiner | {"boundary": torch.tensor([[0, 0, 6, 9]])}


def with_parents(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def blocks_of(page):
    blocks = defaultdict(list)
    for language, code in FENCED.findall(page.read_text(encoding="utf-8")):
        blocks[language].append(code)
    return blocks


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


class Programs:
    """Runs the shell examples' commands in this process. Those that train or measure only check their arguments."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.known = {"asr-recipe": self.asr_recipe, "python": self.python, "./run.sh": self.run_sh}
        self.known |= dict.fromkeys(["torchrun", ".venv/bin/torchrun"], self.torchrun)
        self.known |= {f"local/{script.name}": lambda *_: None for script in ROOT.glob("local/*.sh")}
        for script in ROOT.glob("egs/*/run.sh"):
            recipe = re.search(r"recipe=\w+", script.read_text())[0]
            self.known[str(script.relative_to(ROOT))] = lambda *words, recipe=recipe: self.run_sh(recipe, *words)

    def run_script(self, script):
        setup = ["set -euo pipefail", "exec 3<&0 4>&1 </dev/null >/dev/null", 'srun() { "$@"; }']
        setup += [r"""ask() { printf '%s\0' "$@" >&4; echo >&4; read -r -d '' reply <&3; echo "$reply"; }"""]
        setup += [f'{name}() {{ ask {name} "$@"; }}' for name in self.known]
        setup += [f"{name}() {{ :; }}" for name in OUTSIDE_PROGRAMS]
        environment = {"PATH": "/nonexistent", "SLURM_JOB_NODELIST": "a", "SLURM_NNODES": "2", "SLURM_JOB_ID": "1"}
        command, pipe = [shutil.which("bash"), "-c", "\n".join([*setup, script])], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, encoding="utf-8") as bash:
            while line := bash.stdout.readline():
                name, *words = (word for word in line.split("\0")[:-1] if word != "...")
                self.known[name](*words)
                print(self.capsys.readouterr().out, end="\0", file=bash.stdin, flush=True)
            assert (bash.stderr.read(), bash.wait()) == ("", 0)

    def asr_recipe(self, command, *words):
        if flags := optional_flags(words):
            with pytest.raises(SystemExit):
                main([command, "--help"])
            assert flags <= set(re.findall(r"--[\w-]+", self.capsys.readouterr().out))
            return
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((SAMPLES * 32768).astype("<i2").tobytes())))
        status = main([command, *words, *["--show-config"] * (command == "run")])
        assert status == 0, f"asr-recipe {command} {' '.join(words)}\n{self.capsys.readouterr().err}"

    def run_sh(self, *words):
        self.asr_recipe("run", *(word for word in words if word != "--setup-only"))

    def torchrun(self, *words):
        parsed = torch.distributed.run.parse_args(words)
        assert (parsed.module, parsed.training_script) == (True, "asr_recipe.train")
        self.asr_recipe("run", *parsed.training_script_args)

    def python(self, flag, module, *words):
        assert flag == "-m" and module.startswith("benchmarks.")

        def stop(parser):
            raise SystemExit(parser)

        with self.monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            patch.setattr(ArgumentParser, "parse_args", stop)
            patch.delitem(sys.modules, module, raising=False)
            runpy.run_module(module, run_name="__main__")
        if flags := optional_flags(words):
            assert flags <= set(re.findall(r"--[\w-]+", stopped.value.code.format_help()))
        else:
            stopped.value.code.parse_args(words)


def optional_flags(words):
    """Every flag of a synopsis, such as `[--stage N]`; none of a real command."""
    return set(re.findall(r"--[\w-]+", " ".join(words))) if any(word.startswith("[--") for word in words) else set()


@for_each([page for page in PAGES if "```" in page.read_text(encoding="utf-8")])
def test_examples_run(page, files, tmp_path, monkeypatch, capsys):
    blocks = blocks_of(page)
    assert sum(map(len, blocks.values())) * 2 == page.read_text(encoding="utf-8").count("```")
    assert set(blocks) <= {"sh", "python", "json", ""}
    for block in blocks[""]:
        assert not re.search(r"^(asr-recipe|\S*run\.sh|python|torchrun|import|from) ", block, re.M), "tag its language"
    for block in blocks["json"]:
        json.loads(block)

    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks["sh"] + blocks["python"])
    for name in set(re.findall(r"(?<![\w/*])\w[\w/]*/model\b(?!\.)", code)):
        shutil.copytree("xs", name)
    for name in set(re.findall(r"(?<![\w/*])\w[\w/]*\.(?:wav|flac|mp3)\b", code)):
        soundfile.write(with_parents(Path(name)), SAMPLES, 16000)
    if "work/demo/corpora" in code:
        assert main(["run", "--stop-stage", "0"]) == 0

    Programs(monkeypatch, capsys).run_script("\n".join(blocks["sh"]))
    namespace = variables()
    for block in blocks["python"]:
        compile(block, str(page), "exec")
        if re.search(rf"^(from|import) ({'|'.join(OUTSIDE_PACKAGES)})\b", block, re.M):
            block = "\n".join(re.findall(r"^(?:from|import) asr_recipe.*", block, re.M))
        exec(block, namespace)
        if promised := re.findall(r"# prints (.*)", block):
            assert capsys.readouterr().out.split() == " ".join(promised).split()


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("bash", "asr-recipe --help"),
        ("", "asr-recipe --help"),
        ("sh", "unknown-program"),
        ("sh", "./run.sh train.epoch=3"),
        ("sh", "asr-recipe run [--stages N]"),
        ("sh", "asr-recipe transcribe exp/model a.wav --hotwords unknown.txt"),
        ("sh", "python -m benchmarks.pauses a b --pairs many"),
        ("python", "print(1)  # prints 2"),
    ],
)
def test_a_faulty_example_is_noticed(language, code, files, tmp_path, monkeypatch, capsys):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{code}\n```\n")
    with pytest.raises((AssertionError, SystemExit)):
        test_examples_run(page, files, tmp_path, monkeypatch, capsys)


@for_each(PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", prose_of(target), re.M) if anchor and target.is_file() else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(link)
    assert not broken


def test_settings_named_in_prose_exist():
    keys = dict(flatten(asdict(load_config({}))))
    groups = "|".join({key.split(".")[0] for key in keys if "." in key})
    known = {prefix for key in keys for prefix in itertools.accumulate(key.split("."), "{}.{}".format)}
    unknown = [
        f"{page.name}: {key}"
        for page in PAGES
        for span in re.findall(r"`([^`]+)`", prose_of(page))
        for key in re.findall(rf"(?:^|[ '])((?:{groups})(?:\.\w+)+)", span)
        if key not in known and not key.endswith((".py", ".tsv", ".safetensors"))
    ]
    assert not unknown


def test_the_lattice_pictures_are_current(monkeypatch):
    monkeypatch.chdir(ROOT)
    pictures = dict(runpy.run_path("local/draw_lattices.py")["pictures"]())
    assert set(pictures) == set(Path("docs").glob("lattice-*.svg"))
    for path, drawn in pictures.items():
        stored, drawn = (list(map(float, re.findall(r"\d+\.?\d*", svg))) for svg in (path.read_text("utf-8"), drawn))
        assert stored == pytest.approx(drawn, abs=0.11), "run local/draw_lattices.py"  # the last digit may round apart
