"""Run one command as several cooperating processes on this machine, as torchrun would, but with plain errors."""

import os
import signal
import socket
import subprocess
import sys
import time

from asr_recipe.data.parallel import available_cores
from asr_recipe.errors import Interrupted, require
from asr_recipe.train.world import caught_signals

GRACE_SECONDS = 10


def launch(arguments: list[str], processes: int) -> int:
    """Run `asr-recipe ARGUMENTS` in each, and return the status of the first that fails, or 0."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"OMP_NUM_THREADS": str(max(1, available_cores() // processes))} | dict(os.environ)
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    command = [sys.executable, "-m", "asr_recipe", *arguments]
    with caught_signals() as signals:
        children = [
            subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(processes)
        ]
        try:
            status = _first_failure(children, signals)
            deadline = time.monotonic() + GRACE_SECONDS  # the others notice by themselves, and say why they end
            while time.monotonic() < deadline and any(child.poll() is None for child in children):
                time.sleep(0.1)
        finally:
            for child in children:
                child.kill()
                child.wait()
    if status >= 0:
        return status
    require(signals, f"a process was killed by {signal.strsignal(-status)!r}; the same command resumes")
    return Interrupted.status


def _first_failure(children: list[subprocess.Popen], signals: list[int]) -> int:
    forwarded = False
    while True:
        statuses = [child.poll() for child in children]
        if any(statuses) or None not in statuses:
            return min(filter(None, statuses), default=0)
        if signals and not forwarded:
            forwarded = True
            for child in children:
                child.terminate()
        time.sleep(0.1)
