"""Work on many files at once."""

import os
from collections.abc import Callable, Collection, Iterator
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from asr_recipe.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Collection[Item], label: str) -> Iterator[Result]:
    """Results in order, with one thread for each core that the job was given.

    Decoding, hashing and waiting for a disk all release the GIL, so threads do, and nothing is forked or pickled.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    chunk = max(1, min(64, len(items) // (16 * cores)))
    with ThreadPool(cores) as pool:
        yield from progress(pool.imap(function, items, chunk), label, total=len(items), unit=" files")
