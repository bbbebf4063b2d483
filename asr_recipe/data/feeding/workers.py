"""Worker processes that leave signals to their parent, and never outlive it."""

import atexit
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from asr_recipe.data.parallel import available_cores

log = logging.getLogger(__name__)

MAX_POOL = 32  # each worker holds PyTorch, and a container may see all the cores of a large host
_PARENT_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}


def in_pool(function: Callable[[Any], Any], jobs: Iterable[Any], parallel: bool) -> Iterator[Any]:
    """Like `map`, on all cores if `parallel`. Takes jobs only a little ahead of their results."""
    cores = min(available_cores(), MAX_POOL)
    if not parallel or cores == 1:
        yield from map(function, jobs)
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each worker's NumPy starts a thread for every core
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), initializer=_start_worker) as pool:
        pending: deque[Future] = deque()
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetched(source: Dataset, requests: Iterable[Any], workers: int, pin: bool) -> Generator[Any, None, None]:
    """`source[request]` for each request in order, made ahead of time by `workers` processes (0: on demand)."""
    # A fork server, the default from Python 3.14, would die of a signal to the whole job and take the workers along.
    context = "spawn" if workers and multiprocessing.get_start_method() == "forkserver" else None
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=requests,
        collate_fn=_Sender() if workers else _unchanged,
        num_workers=workers,
        multiprocessing_context=context,
        pin_memory=pin,
        worker_init_fn=_start_loader_worker,
        generator=torch.Generator(),  # or it would draw a seed from the global generator
    )
    if not workers:
        yield from loader
        return
    gc.collect()  # a forked worker dies if it frees a GPU tensor that it inherited as garbage
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENT_SIGNALS)  # inherited: covers the workers' start-up
    try:
        results: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop() -> None:
        results._shutdown_workers()
        for worker in results._workers:
            worker.kill()  # torch and multiprocessing would use SIGTERM, then wait for ever

    atexit.register(stop)
    try:
        warned = False
        for result in results:
            if isinstance(result, bytes) and not warned:
                warned = True
                log.warning("Batches arrive slowly, because /dev/shm is full. In Docker, add --shm-size=8g")
            yield pickle.loads(result) if isinstance(result, bytes) else result
    finally:
        atexit.unregister(stop)
        stop()


def _unchanged(value: Any) -> Any:
    return value


class _Sender:
    """In shared memory, or else as bytes. The loader would drop a batch that does not fit, and wait for it for ever."""

    full = False

    def __call__(self, batch: Any) -> Any:
        if not self.full:
            with suppress(RuntimeError):
                return batch.share_memory()
            self.full = True  # for good, because each failure leaks a file descriptor
        return pickle.dumps(batch)


def _start_worker() -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a pool at once, without a traceback from each worker
    torch.set_num_threads(1)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _start_loader_worker(_: int) -> None:
    _start_worker()
    # Slurm and Ctrl-C signal every process, and the trainer needs its batches until it has saved.
    for number in _PARENT_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
