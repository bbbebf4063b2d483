import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

TRAINER = """
import multiprocessing, os, pickle, signal, sys
multiprocessing.set_start_method(sys.argv[2])
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda *_: None)
with open(sys.argv[1], "rb") as file:
    batches = pickle.load(file).batches(range(1000), workers=1, pin=False)
next(batches)
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    os.killpg(0, number)  # this process leads a session of its own
print([next(batches).ids for _ in range(10)], flush=True)
if sys.argv[3] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_t5_workers_and_resuming_give_the_same_batches(common):
    shop, corpus = common
    training_set = shop.training_set(corpus, augment={"join_fraction": 0.3, "edge_pause": 0.2})
    state = torch.get_rng_state()
    unbroken = list(training_set.plan(8, 3).batches(range(30), workers=0, pin=False))
    resumed = list(training_set.plan(8, 3).batches(range(7, 30, 2), workers=2, pin=False))
    assert torch.equal(torch.get_rng_state(), state)
    for one, other in zip(unbroken[7::2], resumed, strict=True):
        assert one.ids == other.ids
        assert all(torch.equal(getattr(one, name), getattr(other, name)) for name in ("inputs", "tokens", "noise"))


@pytest.mark.parametrize(("method", "end"), [("spawn", "exits"), ("fork", "killed"), ("forkserver", "killed")])
def test_workers_survive_signals_to_the_group_and_end_with_the_trainer(common, tmp_path, method, end):
    shop, corpus = common
    plan = shop.training_set(corpus).plan(8, 0)
    (tmp_path / "plan").write_bytes(pickle.dumps(plan))
    command = [sys.executable, "-c", TRAINER, tmp_path / "plan", method, end]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as trainer:
        try:
            output, _ = trainer.communicate(timeout=120)  # returns only when the worker has closed the pipe too
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(trainer.pid, signal.SIGKILL)
    assert output.strip() == str([batch.ids for batch in plan.batches(range(1, 11), workers=0, pin=False)])
    assert trainer.returncode == (0 if end == "exits" else -signal.SIGKILL)


def test_batches_come_whole_when_shared_memory_is_full(common, caplog):
    shop, corpus = common
    plan, limits = shop.training_set(corpus).plan(8, 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    batches, others = plan.batches(range(6), workers=1, pin=False), set(multiprocessing.active_children())
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # the worker inherits it
    try:
        first = next(batches)
        [worker] = set(multiprocessing.active_children()) - others
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for one, other in zip([first, *batches], plan.batches(range(6), workers=0, pin=False), strict=True):
        assert one.ids == other.ids and torch.equal(one.inputs, other.inputs)
    assert caplog.text.count("/dev/shm is full") == 1
    leaked = set(Path("/dev/shm").glob(f"torch_{worker.pid}_*"))
    for file in leaked:
        file.unlink()
    assert len(leaked) <= 1
