"""The sampler alone, on made-up lengths."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from asr_recipe.data.feeding.plan import SHARD_WINDOW, BatchPlan, Source

READER = SimpleNamespace(join_frames=300, edge_frames=20)


def source_of(frames, passes=1.0, shard_size=10**9):
    frames = np.asarray(frames, np.int32)
    return Source(frames, frames // 20, np.arange(len(frames)) // shard_size, passes)


def plan_of(sources, cap, seed=0, join=0.0, noise=0.0, reader=READER):
    return BatchPlan(sources, reader, cap, seed, 30, join, 3000, noise)


def epoch(plan, number=0):
    return [plan.request(number * plan.batches_per_epoch + n) for n in range(plan.batches_per_epoch)]


def items(requests):
    return [pair for request in requests for row in request.rows for pair in row]


@pytest.mark.parametrize("seed", range(40))
def test_every_utterance_comes_once_an_epoch_within_the_cap(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 3, 20, 400], rng.integers(1, 4))
    lengths = [rng.integers(9, rng.choice([10, 300, 3000]), size) for size in sizes]
    for each in lengths:
        each[1::7] = 0  # left out
    cap, join, noise = int(rng.choice([100, 2500, 100_000])), rng.choice([0, 0.3, 1]), rng.choice([0, 0.1])
    plan = plan_of([source_of(each) for each in lengths], cap, seed, join, noise)
    for number in (0, 5):
        requests = epoch(plan, number)
        assert sorted(items(requests)) == [(s, n) for s, each in enumerate(lengths) for n in np.flatnonzero(each)]
        for request in requests:
            rows = [[lengths[source][item] for source, item in row] for row in request.rows]
            assert max(map(sum, rows)) <= request.frames
            assert len(rows) * request.frames <= cap or [len(row) for row in rows] in ([1], [0])
            tokens = max(sum(frames // 20 for frames in row) for row in rows)
            assert any(len(rows) <= b and request.frames <= t and tokens <= s for b, t, s in plan.shapes())


@pytest.mark.parametrize(
    ("count", "cap", "least"), [(30_000, 100_000, 0.93), (30_000, 30_000, 0.93), (500, 10_000, 0.8)]
)
def test_batches_are_full_despite_a_long_tail(count, cap, least):
    frames = np.random.default_rng(0).lognormal(6, 0.5, count).clip(15, 3000).astype(int)
    plan = plan_of([source_of(frames)], cap, reader=SimpleNamespace(join_frames=0, edge_frames=0))
    assert frames.sum() / (plan.batches_per_epoch * cap) > least
    assert len(plan.shapes()) <= 30


def test_epochs_and_seeds_differ_in_bucket_order_and_company():
    source = source_of(np.random.default_rng(0).integers(100, 1500, 600))
    runs = epoch(plan_of([source], 10_000)), epoch(plan_of([source], 10_000), 1), epoch(plan_of([source], 10_000, 1))
    for one, other in itertools.combinations(runs, 2):
        assert [request.frames for request in one] != [request.frames for request in other]
        assert not {frozenset(items([r])) for r in one} & {frozenset(items([r])) for r in other}


def test_a_batch_follows_from_its_number_alone():
    sources = [source_of(np.arange(100, 400), 0.4, 10), source_of(np.arange(100, 150), 2.5)]
    plan = plan_of(sources, 3000, join=0.2, noise=0.1)
    in_order = [plan.request(number) for number in range(4 * plan.batches_per_epoch)]
    other = plan_of(sources, 3000, join=0.2, noise=0.1)
    for number in np.random.default_rng(0).permutation(len(in_order))[:40].tolist():
        assert other.request(number) == in_order[number]


def test_t3_the_worst_shapes_cover_many_short_and_few_long():
    plan = plan_of(
        [source_of([100] * 6000 + [3000] * 200)], 60_000, reader=SimpleNamespace(join_frames=0, edge_frames=0)
    )
    assert plan.worst_shapes() == [(20, 3000, 150), (600, 100, 5)]


def test_weighted_sources_are_mixed_throughout_and_all_used():
    plan = plan_of([source_of([200] * 1000, 0.25), source_of([200] * 100, 2.5)], 5000)
    requests = [request for number in range(4) for request in epoch(plan, number)]
    assert Counter(items(requests)) == {(0, n): 1 for n in range(1000)} | {(1, n): 10 for n in range(100)}
    assert all(0.4 < np.mean([source for source, _ in items([request])]) < 0.6 for request in requests)


def test_a_batch_reads_few_shards_and_their_order_changes():
    plan = plan_of([source_of(np.random.default_rng(0).integers(100, 1500, 50_000), shard_size=500)], 10_000)
    first_shards = []
    for number in (0, 1):
        shards = [{item // 500 for _, item in items([request])} for request in epoch(plan, number)]
        assert max(map(len, shards)) <= 2 * SHARD_WINDOW
        assert max(len(set().union(*shards[n : n + 20])) for n in range(len(shards))) <= 4 * SHARD_WINDOW
        first_shards.append(set().union(*shards[:20]))
    assert first_shards[0] != first_shards[1]
