"""The real command on a GPU, from a corpus to text."""

import json
import math

import pytest
import torch

from asr_recipe import Recognizer
from asr_recipe.train.monitor import read_metrics

pytestmark = pytest.mark.gpu

FAST = "train.compile=true", "train.graphs=true", "train.kernels=true", "loss.backend=triton"
ONE_RANK = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 1 -m asr_recipe.train"


def assert_learnt(exp):
    rows = [row for row in read_metrics(exp.folder) if "train/simple" in row]
    assert not any(row["train/skipped"] for row in rows)
    assert rows[-1]["train/simple"] < 0.8 * rows[0]["train/simple"] < math.inf


@pytest.mark.parametrize("more", [[], ["model.causal=true", "features.stored=false"]], ids=["offline", "causal"])
def test_every_stage_runs_and_the_model_reads_as_on_a_cpu(experiment, tones, capsys, monkeypatch, more):
    exp = experiment()
    assert exp.run("--stop-stage", "7", "train.max_steps=60", "train.log_every=5", "decode.methods=null", *more) == 0
    assert "on 1 x cuda" in capsys.readouterr().err
    assert_learnt(exp)
    assert json.loads((exp.folder / "results.json").read_text())["test"]["beam"]["utterances"] == 3

    def tokens(device):
        recognizer, clips = Recognizer.load(exp.folder / "model", device), sorted(tones.glob("test*.wav"))
        options = {}, {"method": "ctc_beam"}, {"hotwords": ["MID LOW"]}
        results = [result for each in options for result in recognizer.transcribe(clips, **each)]
        return [result.token_ids for result in results], recognizer.align(clips[0], "LOW").words[0].start

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert tokens("cuda") == tokens("cpu")


def test_a_run_moves_between_a_cpu_and_a_gpu(experiment, capsys):
    exp = experiment()
    for step, device in (20, "cpu"), (40, "cuda"), (60, "cpu"):
        assert (
            exp.run("train.max_steps=60", "train.log_every=5", f"train.stop_at={step}", f"train.device={device}") == 0
        )
    assert "resumed from step 40" in capsys.readouterr().err
    assert_learnt(exp)


@pytest.mark.parametrize("more", [(), FAST], ids=["plain", "fast"])
def test_nccl_with_accumulation(experiment, more):
    exp, settings = experiment(), ["train.max_steps=60", "train.log_every=5", "train.batch_seconds=4", *more]
    assert exp.run(*settings, "--stop-stage", "3") == 0
    assert exp.start(*settings, command=ONE_RANK.split()).wait() == 0, exp.log
    assert "each of 2 batch(es)" in exp.log
    assert_learnt(exp)
