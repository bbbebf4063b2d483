"""Which utterances make up each batch of a run. It all follows from the seed and the batch's number."""

import logging
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asr_recipe.data.feeding.batch import Batch, BatchReader, Request
from asr_recipe.data.feeding.workers import prefetched
from asr_recipe.errors import require

log = logging.getLogger(__name__)

SHARD_WINDOW = 4  # this many shards are shuffled together, so reads stay within a few files at a time
BATCHES_PER_BUCKET = 2  # with fewer, an utterance would meet the same others in every epoch


class Shape(NamedTuple):
    utterances: int
    frames: int
    tokens: int


@dataclass
class Source:
    """One source's items (utterances at each speed), as the plan sees them."""

    frames: np.ndarray  # [items]; 0 for what is left out
    token_counts: np.ndarray  # [utterances]
    shards: np.ndarray  # [utterances]
    passes: float  # over it in each epoch; 1 without weights

    def utterances(self, items: np.ndarray) -> np.ndarray:
        return items // (len(self.frames) // len(self.shards))


@dataclass
class Lane:
    """Batches of one shape, made of the stretch from `first` of a bucket's shuffled items."""

    bucket: int
    first: int
    rows: int  # examples with speech
    joined: int  # utterances in each of them
    noise_rows: int
    frames: int
    tokens: int
    batches: int


def bucket_edges(histogram: np.ndarray, cap: int, most: int) -> np.ndarray:
    """The longest frame count of each bucket, chosen to waste the least on padding and on part-filled batches."""
    lengths, total = np.flatnonzero(histogram), np.cumsum(histogram)
    by_count = np.searchsorted(total, np.linspace(1, total[-1], 200))
    by_length = lengths[np.searchsorted(lengths, np.linspace(lengths[0], lengths[-1], 200))]
    edges = np.unique(np.concatenate([[0], by_count, by_length]))
    counts = total[edges] - total[edges][:, None]  # [from, to]
    batches = np.ceil(counts / np.maximum(cap // edges.clip(min=1), 1))
    waste = counts * edges + cap * np.maximum(batches, BATCHES_PER_BUCKET)
    waste[counts <= 0] = np.inf
    np.fill_diagonal(waste, 0)  # a bucket may go unused
    best, previous = waste[0], []
    for _ in range(min(most, len(edges)) - 1):
        candidates = best[:, None] + waste
        best = candidates.min(0)
        previous.append(candidates.argmin(0))
    chosen = [len(edges) - 1]
    for step in reversed(previous):
        chosen.append(step[chosen[-1]])
    return np.setdiff1d(edges[chosen], [0])


class BatchPlan:
    """An endless stream of batches of at most `cap` frames with their padding; a longer utterance goes alone."""

    def __init__(
        self,
        sources: list[Source],
        reader: BatchReader,
        cap: int,
        seed: int,
        buckets: int,
        join_fraction: float,
        longest_join: int,
        noise_only_fraction: float,
    ) -> None:
        self._sources, self._reader, self._seed = sources, reader, seed % 2**64
        histogram = np.zeros(max(source.frames.max(initial=0) for source in sources) + 1)
        for source in sources:
            lengths, counts = np.unique(source.frames, return_counts=True)
            histogram[lengths] += counts * (lengths > 0) * source.passes
        full_batches = histogram @ np.arange(len(histogram)) / cap
        edges = bucket_edges(np.ceil(histogram), cap, int(np.clip(full_batches / BATCHES_PER_BUCKET, 1, buckets)))
        self._members = [  # [bucket][source] items
            [np.flatnonzero((each.frames > low) & (each.frames <= high)).astype(np.int32) for each in sources]
            for low, high in zip([0, *edges], edges)
        ]
        self._quotas = [  # [bucket][source] items in an epoch
            [int(np.ceil(len(items) * source.passes)) for items, source in zip(members, sources)]
            for members in self._members
        ]
        self._lanes: list[Lane] = []
        for bucket, longest in enumerate(edges.tolist()):
            items = sum(self._quotas[bucket])
            tokens = max(
                int(source.token_counts[source.utterances(members)].max(initial=0))
                for source, members in zip(sources, self._members[bucket])
            )
            pairs = round(items * join_fraction) // 2 if 2 * longest < min(cap, longest_join) else 0
            for first, rows, joined, noise_rows, limit in (
                (0, pairs, 2, 0, min(cap, longest_join)),
                (2 * pairs, items - 2 * pairs, 1, round(items * noise_only_fraction), max(cap, longest)),
            ):
                frames = min(joined * longest + (joined - 1) * reader.join_frames + 2 * reader.edge_frames, limit)
                if rows + noise_rows:
                    batches = -(-(rows + noise_rows) // max(cap // frames, 1))
                    self._lanes.append(Lane(bucket, first, rows, joined, noise_rows, frames, joined * tokens, batches))
        self._lane_starts = np.cumsum([0, *(lane.batches for lane in self._lanes)])
        self.batches_per_epoch = int(self._lane_starts[-1])
        self._epoch = -1
        self._order = np.zeros(0, int)
        self._drawn: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def shapes(self) -> list[Shape]:
        """One for each kind of batch; every batch fits inside one of them."""
        return [
            Shape(-(-(lane.rows + lane.noise_rows) // lane.batches), lane.frames, max(lane.tokens, 1))
            for lane in self._lanes
        ]

    def worst_shapes(self) -> list[Shape]:
        """The few shapes that need the most memory: for frames, for attention, for tokens and for the lattice."""
        shapes = self.shapes()
        rows, frames, tokens = np.array(shapes, float).T
        costs = rows * frames, rows * frames**2, rows * tokens, rows * frames * tokens
        return sorted({shapes[cost.argmax()] for cost in costs})

    def batches(self, indices: Iterable[int], workers: int, pin: bool) -> Generator[Batch, None, None]:
        """The batches with these numbers. Closing the generator ends its workers."""
        recent: deque[tuple[int, int]] = deque(maxlen=50)
        with closing(prefetched(self._reader, map(self.request, indices), workers, pin)) as batches:
            for batch in batches:
                for failure in batch.failures:
                    log.error("Left out of its batch: %s", failure)  # the level that every rank prints
                recent.append((len(batch.failures), len(batch.ids)))
                if batch.failures:
                    failed, read = map(sum, zip(*recent))
                    require(failed < max(20, read), f"Most training audio cannot be read; last: {batch.failures[-1]}")
                yield batch

    def request(self, index: int) -> Request:
        epoch, position = divmod(index, self.batches_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order, self._drawn = epoch, self._batch_order(epoch), {}
        number = self._lane_starts.searchsorted(self._order[position], side="right") - 1
        lane, batch = self._lanes[number], int(self._order[position] - self._lane_starts[number])
        if lane.bucket not in self._drawn:
            self._drawn[lane.bucket] = self._draw(lane.bucket, epoch)
        # Both rows and noise rows are spread evenly, so no batch is a small remainder.
        total = lane.rows + lane.noise_rows
        start, end = batch * total // lane.batches, (batch + 1) * total // lane.batches
        first, last = start * lane.rows // total, end * lane.rows // total
        stretch = slice(lane.first + first * lane.joined, lane.first + last * lane.joined)
        pairs = list(zip(*(column[stretch].tolist() for column in self._drawn[lane.bucket])))
        rows = [pairs[row * lane.joined : (row + 1) * lane.joined] for row in range(end - start)]
        return Request(rows, lane.frames, [self._seed, 0, index])

    def _batch_order(self, epoch: int) -> np.ndarray:
        """The lanes' batches, interleaved. Each lane advances steadily, which keeps all near the same shards."""
        rng = np.random.default_rng([self._seed, 1, epoch])
        return np.concatenate([_steady_times(lane.batches, rng) for lane in self._lanes]).argsort(kind="stable")

    def _draw(self, bucket: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The sources and items that a bucket has in this epoch, in the order of use."""
        rng, quotas = np.random.default_rng([self._seed, 2, epoch, bucket]), self._quotas[bucket]
        items = np.concatenate([self._next_items(bucket, source, epoch) for source, n in enumerate(quotas) if n])
        order = np.concatenate([_steady_times(quota, rng) for quota in quotas]).argsort(kind="stable")
        joined = sum(lane.rows * 2 for lane in self._lanes if lane.bucket == bucket and lane.joined == 2)
        if joined:  # they go first, but come from all over the epoch
            order = order[np.argsort(rng.permutation(len(order)) >= joined, kind="stable")]
        return np.repeat(np.arange(len(quotas), dtype=np.int16), quotas)[order], items[order]

    def _next_items(self, bucket: int, number: int, epoch: int) -> np.ndarray:
        """This epoch's stretch of endless shuffled passes, so that a source with a low weight is still all used."""
        source, members, quota = self._sources[number], self._members[bucket][number], self._quotas[bucket][number]
        first_pass, start = divmod(epoch * quota, len(members))
        shards, passes = source.shards[source.utterances(members)], []
        for turn in range(first_pass, first_pass + -(-(start + quota) // len(members))):
            windows = np.random.default_rng([self._seed, 3, number, turn]).permutation(source.shards[-1] + 1)
            within = np.random.default_rng([self._seed, 4, number, turn, bucket]).random(len(members))
            passes.append(members[(windows[shards] // SHARD_WINDOW + within).argsort()])
        return np.concatenate(passes)[start : start + quota]


def _steady_times(count: int, rng: np.random.Generator) -> np.ndarray:
    """Rising times from 0 to 1, one at a random place in each of `count` equal slots."""
    return (np.arange(count) + rng.random(count)) / max(count, 1)
