import subprocess
import sys
from pathlib import Path

import pytest

from asr_recipe.choices import for_vocabulary
from asr_recipe.cli import COMMANDS, main
from asr_recipe.config import load_config, parse_overrides


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.epoch=3", "train.epoch is not a setting; did you mean train.epochs?"),
        ("+train.foo=3", "train.foo is not a setting"),
        ("causal=true", "did you mean model.causal?"),
        ("recipe=libri", "recipe=libri is not one of: aishell,"),
        ("model=xl", "model=xl is not one of: l, m, mini, s, tiny, xs"),
        ("librispeech", "expected key=value"),
        ("train.epochs=many", "train.epochs"),
        ("train.max_steps=0", "train.max_steps=0 must be above 0"),
        ("seed=1,2", "--multirun"),
        ("model.encoder.dims=[1,2]", "one for each of 3 stacks"),
        ("model.causal=true train.chunk_sizes=[6]", "chunk size 6 must be a positive multiple of 4"),
        ("model.transducer=false loss.ctc_weight=0", "needs a CTC head"),
        ("model.vocab_size=9", "set vocab.size"),
        ("loss.ctc_weight=0 decode.methods=[ctc_greedy]", "needs loss.ctc_weight above 0"),
        ("loss.backend=k2", "k2-fsa.github.io"),
        ("recipe=custom", "corpus.train is not set"),
        ("recipe=custom corpus.train=/no/such.tsv", "/no/such.tsv"),
        ("recipe=librispeech corpus.root=/no/such", "/no/such"),
        ("finetune.model=/no/such", "/no/such: not a model folder"),
        ("--stage 6", "has no checkpoint: train first"),
        ("--stage 5 --stop-stage 4", "the stages go from 0 to 7"),
    ],
)
def test_a_mistake_stops_the_run_with_one_line(arguments, message, tmp_path, capsys):
    assert main(["run", f"work_dir={tmp_path}", *arguments.split()]) == 1
    (error,) = [line for line in capsys.readouterr().err.splitlines() if "== Stage" not in line]
    assert error.startswith("error: ")
    assert message in error
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("path", ["~/data", "/数据/a (1).csv", "exp/lr=0.04", "a,b", "1e3", "x/${HOME}", "it's [1]"])
def test_paths_are_taken_as_typed(path):
    config = load_config(parse_overrides(["recipe=custom", f"corpus.train={path}", f"work_dir={path}"]))
    assert Path(config.corpus.train) == config.work == Path(path).expanduser().resolve()
    assert config.exp == config.work / "exp"


def test_recipes_choose_their_vocabularies():
    english, mandarin, icefall = (load_config({"recipe": r}) for r in ("librispeech", "aishell", "aishell_icefall"))
    assert (english.vocab.kind, english.vocab.size, mandarin.vocab.kind, mandarin.vocab.size) == (
        "bpe",
        500,
        "char_bpe",
        2000,
    )
    assert (icefall.vocab.kind, icefall.model.context_size, mandarin.model.context_size) == ("char", 1, 2)
    assert load_config({"recipe": "demo_zh", "vocab": "char"}).vocab.kind == "char"


def test_chinese_text_gets_a_token_for_every_character():
    texts = [chr(0x4E00 + i) + "OK" for i in range(3000)]
    chosen = for_vocabulary(10, texts)
    assert chosen["vocab"] == "char_bpe2000"
    assert chosen["vocab.size"] > 3000 + 256 + 3


def test_help_does_not_import_torch():
    script = f"""
import contextlib, sys
from asr_recipe.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
sys.exit("torch" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("usage:")) == (0, len(COMMANDS)), result.stderr
