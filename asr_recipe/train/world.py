"""The processes of one training job, as torchrun describes them, and the little that they say to each other."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from asr_recipe.errors import UserError, require

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)  # Slurm warns with the last


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the processes on this machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, over all processes."""
        if self.size > 1:
            with self._peers_needed():
                dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """Each flag, if any process has it. This goes from host to host, so it does not wait for a GPU."""
        return list(flags) if self.size == 1 else self.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self._peers_needed():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def _peers_needed(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise UserError(
                f"rank {self.rank}: another process has died, or has not answered within train.timeout_seconds. "
                f"Start the job again and it resumes from the last checkpoint. ({str(error).splitlines()[0]:.200})"
            ) from error


def choose_device(name: str, processes: int = 1, index: int = 0) -> torch.device:
    """The device of process `index` of those on this machine."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    require(processes <= gpus, f"{processes} GPU(s) needed, one for each process, but PyTorch sees {gpus}")
    return torch.device("cuda", index)


@contextmanager
def joined(device_name: str, timeout_seconds: float) -> Iterator[World]:
    def variable(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    local_size = variable("LOCAL_WORLD_SIZE", 1)
    device = choose_device(device_name, local_size, variable("LOCAL_RANK", 0))
    world = World(device, variable("RANK", 0), variable("WORLD_SIZE", 1), local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world.size == 1:
        yield world
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
    dist.all_reduce(torch.zeros(1, device=device))  # NCCL takes its memory, or says what is wrong, before all else
    yield world
    dist.destroy_process_group()


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collect requests to stop instead of dying of them. A second Ctrl-C ends the process at once."""
    caught: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
