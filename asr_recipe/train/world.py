"""The processes of one training job, as torchrun describes them, and the little that they say to each other."""

import logging
import os
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from asr_recipe.errors import UserError, require

log = logging.getLogger(__name__)

T = TypeVar("T")
NVIDIA_DRIVER = Path("/dev/nvidiactl")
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
        if dist.is_initialized():
            with self.peers_needed():
                dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """Each flag, if any process has it. This goes from host to host, so it does not wait for a GPU."""
        return list(flags) if self.size == 1 else self.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self.peers_needed():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def peers_needed(self) -> Iterator[None]:
        try:
            yield
        except torch.AcceleratorError:  # this process's own GPU has failed
            raise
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


def check_device(name: str, processes: int) -> None:
    """Fail, or say that a GPU will lie idle, before hours of preparation rather than after."""
    falls_back = choose_device(name, processes).type == "cpu" and name == "auto"
    if falls_back and NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        log.warning(
            f"Training on the CPU, because PyTorch {torch.__version__} cannot use this machine's NVIDIA GPU. "
            "Update the driver, or install a PyTorch for the CUDA version that nvidia-smi shows"
        )


@contextmanager
def joined(device_name: str, timeout_seconds: float) -> Iterator[World]:
    def variable(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    local_size = variable("LOCAL_WORLD_SIZE", 1)
    device = choose_device(device_name, local_size, variable("LOCAL_RANK", 0))
    world = World(device, variable("RANK", 0), variable("WORLD_SIZE", 1), local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched() and world.size == 1:
        yield world
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=timeout_seconds)
    with world.peers_needed():
        store = _fresh_part(next(dist.rendezvous("env://", timeout=timeout))[0], world, timeout_seconds)
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    dist.all_reduce(torch.zeros(1, device=device))  # NCCL takes its memory, or says what is wrong, before all else
    yield world
    dist.destroy_process_group()


def _fresh_part(store: dist.Store, world: World, timeout_seconds: float) -> dist.Store:
    """A part of the store that no earlier attempt has written to.

    torchrun keeps its store over a restart, so a process could find a dead peer's address there and wait for ever.
    Nodes count their restarts differently, so the leader picks a name, and tells it to each process's own new name.
    """
    name = uuid.uuid4().hex
    if not world.leads:
        store.set(f"asking/{world.rank}", name)
        part = dist.PrefixStore(store.get(f"answer/{name}").decode(), store)
        part.add("joined", 1)
        return part
    part, deadline = dist.PrefixStore(name, store), time.monotonic() + timeout_seconds
    while part.add("joined", 0) < world.size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not every process has joined")
        for rank in range(1, world.size):
            store.set(f"answer/{store.get(f'asking/{rank}').decode()}", name)
        time.sleep(0.05)
    return part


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
