"""Real processes and real signals."""

import json
import os
import resource
import signal
import socket
import subprocess

import torch

from asr_recipe.errors import Interrupted
from asr_recipe.train.monitor import read_metrics

ENDLESS = "train.max_steps=1000000", "train.checkpoint_every=2"


def assert_same_state(first, second):
    torch.testing.assert_close(first.weights(), second.weights(), atol=0, rtol=0)
    torch.testing.assert_close(first.checkpoint.tensors(), second.checkpoint.tensors(), atol=0, rtol=0)


def children(process):
    return sorted(map(int, subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True).stdout.split()))


def test_t5_a_paused_run_equals_an_unbroken_one(experiment, capsys):
    unbroken, paused = experiment("unbroken"), experiment("paused")
    assert unbroken.run("model.causal=true") == 0
    assert paused.run("model.causal=true", "data.workers=2", "train.stop_at=7") == 0
    assert paused.run("model.causal=true", "data.workers=2") == 0
    assert "resumed from step 7" in capsys.readouterr().err
    assert unbroken.checkpoint.progress.step > 14
    assert_same_state(unbroken, paused)


def test_t7_signals_and_kills_leave_no_trace_in_the_weights(experiment, capsys):
    exp, step = experiment(), 0
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL:
        process = exp.start("train.max_steps=1000000", "train.checkpoint_every=1", "data.workers=1")
        exp.wait_for_step(step + 2)
        while number == signal.SIGKILL and not any(exp.folder.glob("checkpoints/.partial-[0-9]*")):
            assert process.poll() is None  # wait until a checkpoint is being written
        os.killpg(process.pid, number)
        assert process.wait() == (-number if number == signal.SIGKILL else Interrupted.status), exp.log
        step = exp.checkpoint.progress.step
        assert number == signal.SIGKILL or f"stopped by {number.name} and saved step {step}" in exp.log
    unbroken, settings = experiment("unbroken"), ["train.max_steps=1000000", f"train.stop_at={step + 3}"]
    assert exp.run(*settings) == unbroken.run(*settings) == 0
    assert f"resumed from step {step}" in capsys.readouterr().err
    assert_same_state(unbroken, exp)
    assert sorted(path.name[:5] for path in (exp.folder / "checkpoints").iterdir()) == ["step-"] * 3


def test_t7_a_signal_to_the_launcher_stops_all_its_processes_with_the_same_status(experiment):
    exp = experiment()
    process = exp.start(*ENDLESS, "--nproc", "2")
    exp.wait_for_step(2)
    process.terminate()
    assert process.wait() == Interrupted.status, exp.log
    assert f"stopped by SIGTERM and saved step {exp.checkpoint.progress.step}" in exp.log
    assert "Traceback" not in exp.log


def test_t7_a_full_disk_is_named_and_keeps_the_older_checkpoints(experiment):
    exp = experiment()
    assert exp.run(*ENDLESS, "train.stop_at=2") == 0
    process = exp.start(*ENDLESS, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert process.wait() == 1
    assert "error: cannot write" in exp.log
    assert "Traceback" not in exp.log
    assert [path.name for path in (exp.folder / "checkpoints").iterdir()] == ["step-2"]
    assert exp.run(*ENDLESS, "train.stop_at=3") == 0


POISONED = """
import os, sys, torch
from asr_recipe.cli import main
from asr_recipe.data.feeding.augment import Augmenter

calls, clean = 0, Augmenter.__call__
def poisoned(self, batch, seed):
    global calls
    calls += seed is not None
    features, lengths = clean(self, batch, seed)
    bad = os.environ["RANK"] == "1" and seed is not None and (calls == 3 or calls > 6)
    return features * (torch.nan if bad else 1), lengths
Augmenter.__call__ = poisoned
sys.exit(main(["run", "--stage", "4", "--stop-stage", "4", *sys.argv[1:]]))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_t1_one_ranks_bad_gradient_skips_the_step_and_fifty_stop_the_run(experiment):
    exp, shared = experiment(), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    settings = "train.max_steps=1000", "train.log_every=1", "train.checkpoint_every=6"
    ranks = [exp.start(*settings, command=("-c", POISONED), env=os.environ | shared | {"RANK": rank}) for rank in "01"]
    assert [process.wait() for process in ranks] == [1, 1]
    assert exp.log.count("has not been finite for 50 steps, since step 7 (batch 12: train") == 2, exp.log
    assert [row["train/skipped"] for row in read_metrics(exp.folder)[:7]] == [0, 0, 1, 0, 0, 0, 1]
    assert all(value.isfinite().all() for value in exp.weights().values())


def test_t4_two_ranks_give_the_update_of_one_and_count_each_utterance_once(experiment, capsys):
    one, two, settings = experiment("one"), experiment("two"), ["train.step_seconds=24", "train.batch_seconds=12"]
    assert one.run(*settings, "train.stop_at=4") == 0
    assert two.start(*settings, "train.stop_at=4", "--nproc", "2", "--stop-stage", "6").wait() == 0, two.log
    assert two.checkpoint.progress.batches_per_epoch == 5
    torch.testing.assert_close(two.weights(), one.weights(), atol=1e-6, rtol=1e-5)
    assert read_metrics(two.folder)[-1]["dev/utterances"] == 1
    assert json.loads((two.folder / "results.json").read_text())["test"]["greedy"]["utterances"] == 3

    # On with one process and smaller batches: the run still ends after its three epochs.
    assert two.run("train.step_seconds=24", "train.batch_seconds=5") == 0
    assert "resumed from step 4" in capsys.readouterr().err
    progress = two.checkpoint.progress
    assert 3 <= progress.epochs < 3 + progress.batches_per_step / progress.batches_per_epoch


def test_a_second_writer_is_refused_and_a_stuck_rank_ends_the_job(experiment, capsys):
    exp = experiment()
    process = exp.start(*ENDLESS, "--nproc", "2", "train.timeout_seconds=8")
    exp.wait_for_step(2)
    os.kill(children(process)[-1], signal.SIGSTOP)
    assert exp.run(*ENDLESS) == 1
    assert "another run is writing to" in capsys.readouterr().err
    assert process.wait() == 1
    assert "has not answered within train.timeout_seconds" in exp.log


def test_two_nodes_lose_a_worker_and_finish(experiment):
    exp, settings = experiment(), ["train.max_steps=40", "train.checkpoint_every=2", "train.timeout_seconds=60"]
    assert exp.run(*settings, "--stop-stage", "3") == 0
    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 --local-addr 127.0.0.1"
    rendezvous = f"--rdzv-backend c10d --rdzv-id test --rdzv-endpoint 127.0.0.1:{free_port()} -m asr_recipe.train"
    nodes = [exp.start(*settings, command=f"{torchrun} {rendezvous}".split()) for _ in range(2)]
    exp.wait_for_step(2)
    os.kill(children(nodes[1])[0], signal.SIGKILL)
    assert [node.wait(timeout=240) for node in nodes] == [0, 0], exp.log
    assert "resumed from step" in exp.log
    assert exp.checkpoint.progress.step == 40
