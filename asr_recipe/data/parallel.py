"""Work on many files at once."""

import os
from collections.abc import Callable, Collection, Iterator
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from asr_recipe.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    """The cores that this job was given, which under Slurm or taskset are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(function: Callable[[Item], Result], items: Collection[Item], label: str) -> Iterator[Result]:
    """Results in order, with one thread for each core that the job was given.

    Decoding, hashing and waiting for a disk all release the GIL, so threads do, and nothing is forked or pickled.
    """
    cores = available_cores()
    chunk = max(1, min(64, len(items) // (16 * cores)))
    with ThreadPool(cores) as pool:
        yield from progress(pool.imap(function, items, chunk), label, total=len(items), unit=" files")
