import gc
import json
import logging
import os
import re
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from asr_recipe.data.feeding import feature_store, workers
from asr_recipe.data.feeding.augment import AugmentConfig, Augmenter
from asr_recipe.data.feeding.batch import NOISE_ONLY
from asr_recipe.data.feeding.index import Index
from asr_recipe.data.feeding.training_set import LoaderConfig, dev_batches, hours_of_speech
from asr_recipe.errors import UserError

SPEEDS = [0.9, 1.0, 1.1]
PAUSES = {"join_fraction": 0.5, "join_pause": 1.0, "edge_pause": 0.3, "noise_only_fraction": 0.1}


def plain_features(batch):
    return Augmenter(AugmentConfig(), 16000, "cpu")(batch, None)


def ids(batches):
    return [name for batch in batches for name in batch.ids]


def spelled(name):
    """The tokens of what the workshop has an utterance say."""
    return [3, *(4 + int(digit) for digit in re.match(r"\w+-(\d+)", name)[1])]


@pytest.mark.parametrize("stored", [True, False])
def test_an_epoch_has_each_utterance_at_each_speed_with_its_tokens(common, stored):
    shop, corpus = common
    training_set = shop.training_set(corpus, SPEEDS, stored)
    batches = shop.epoch(training_set.plan(8, seed=0))
    assert sorted(ids(batches)) == sorted(f"u-{n}{speed}" for n in range(40) for speed in ("", "_sp0.9", "_sp1.1"))
    assert sum(batch.seconds for batch in batches) == pytest.approx(training_set.epoch_seconds, rel=2e-3)
    for batch in batches:
        assert plain_features(batch)[0][..., 0].numel() <= 800
        assert len(batch.noise) >= batch.inputs.shape[1]
        for name, tokens, count in zip(batch.ids, batch.tokens.tolist(), batch.token_lengths):
            assert tokens == spelled(name) + [0] * (len(tokens) - count)


def test_stored_and_on_the_fly_features_agree(common):
    shop, corpus = common
    stored, computed = (shop.training_set(corpus, SPEEDS, stored) for stored in (True, False))
    for one, other in zip(shop.epoch(stored.plan(8, 0)), shop.epoch(computed.plan(8, 0)), strict=True):
        torch.testing.assert_close(plain_features(one), plain_features(other), atol=0.02, rtol=0)
    torch.testing.assert_close(stored.feature_statistics(), computed.feature_statistics(), atol=0.01, rtol=0)


def test_d1_statistics_are_right_and_safe_for_near_constant_bins(shop):
    corpus = shop.corpus(shop.cuts("u", [1, 2], rate=8000))
    mean, deviation = shop.training_set(corpus).feature_statistics()
    frames = np.concatenate([shop.features(corpus).train[0].load(item) for item in (0, 1)])
    np.testing.assert_allclose(mean, frames.mean(0), atol=1e-3)
    np.testing.assert_allclose(deviation, np.maximum(frames.std(0), 0.5), atol=1e-3)


def test_d3_limits_apply_to_the_original_duration_and_the_rest_is_listed(shop, caplog):
    texts = ["a", "a", "a", "abcdefghij", "a", "a"]
    corpus = shop.corpus(shop.cuts("u", [0.15, 3.0, 3.05, 0.2, 0.1, 1], texts=texts))
    (shop.folder / "u-5.wav").unlink()
    with caplog.at_level(logging.INFO):
        training_set = shop.training_set(corpus, SPEEDS, min_seconds=0.15, max_seconds=3)
    assert Counter(name[:3] for name in ids(shop.epoch(training_set.plan(2, 0)))) == {"u-0": 3, "u-1": 3}
    assert "3 longer than data.max_seconds (0.003 h)" in caplog.text
    [listing] = shop.work.rglob("left_out.jsonl")
    assert str(listing) in caplog.text
    left_out = {line["id"]: line for line in map(json.loads, listing.read_text().splitlines())}
    reasons = [left_out[f"u-{number}"]["reason"] for number in range(2, 6)]
    assert reasons == [
        "longer than data.max_seconds",
        "too short to align",
        "shorter than data.min_seconds",
        "unreadable",
    ]
    assert "u-5.wav" in left_out["u-5_sp0.9"]["error"]


def test_the_key_follows_what_is_kept_and_keeping_nothing_is_an_error(common):
    shop, corpus = common
    keys = [shop.training_set(corpus, max_seconds=limit).key for limit in (30, 20, 1)]
    assert keys[0] == keys[1] != keys[2]
    with pytest.raises(UserError, match=r"nothing to train on: 40 longer than data\.max_seconds"):
        shop.training_set(corpus, max_seconds=0.1)


def test_d7_empty_transcripts_make_a_batch(shop):
    [batch] = shop.epoch(shop.training_set(shop.corpus(shop.cuts("u", [1, 1], texts=["", ""]))).plan(10, 0))
    assert (batch.tokens.tolist(), batch.token_lengths.tolist()) == ([[0], [0]], [0, 0])
    assert batch.tokens.dtype == torch.int64


def test_weights_are_shares_of_the_audio_also_with_shards(shop):
    (shar := shop.folder / "shar").mkdir()
    shop.cuts("a", [0.5] * 24).to_shar(shar, {"recording": "flac"}, shard_size=5)
    corpus = shop.corpus(shar, shop.cuts("b", [1.0] * 4))
    batches = shop.epoch(shop.training_set(corpus, weights=[1, 3]).plan(4, 0))
    assert Counter(name[0] for name in ids(batches)) == {"a": 8, "b": 12}
    with pytest.raises(UserError, match=r"data\.weights"):
        shop.training_set(corpus, weights=[1])


def test_t6_a_late_batch_reads_only_its_own_audio(common, monkeypatch):
    shop, corpus = common
    plan, read, load = shop.training_set(corpus, augment={"noise_probability": 0}).plan(8, 0), [], Index.load
    monkeypatch.setattr(Index, "load", lambda index, item: read.append(index.name(item)) or load(index, item))
    assert next(plan.batches(range(50_000, 10**9), workers=0, pin=False)).ids == read


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")  # noqa: PTH112
def test_t8_memory_and_open_files_stay_flat_over_200_feature_files(shop, monkeypatch):
    monkeypatch.setattr(feature_store, "PART_CUTS", 1)
    monkeypatch.setattr(workers, "available_cores", lambda: 1)
    plan = shop.training_set(shop.corpus(shop.cuts("u", [0.25] * 200))).plan(0.5, 0)
    assert len(list(shop.work.rglob("*.lca"))) == 200
    marks = []
    for number, _ in enumerate(plan.batches(range(2000), workers=0, pin=False)):
        if number in (5, 1999):
            gc.collect()
            marks.append((len(os.listdir("/proc/self/fd")), sys.getallocatedblocks()))  # noqa: PTH208
    assert marks[1][0] <= marks[0][0]
    assert marks[1][1] - marks[0][1] < 2000  # less than one object for each batch


def test_a_file_that_fails_mid_run_is_named_and_many_stop_the_run(shop, caplog):
    plan = shop.training_set(shop.corpus(shop.cuts("u", [1, 1, 1])), stored=False).plan(3, 0)
    (shop.folder / "u-1.wav").unlink()
    assert sorted(ids(shop.epoch(plan))) == ["u-0", "u-2"]
    assert "u-1.wav" in caplog.text
    (shop.folder / "u-0.wav").unlink()
    (shop.folder / "u-2.wav").unlink()
    assert ids(shop.epoch(plan)) == [NOISE_ONLY]
    with pytest.raises(UserError, match="Most training audio cannot be read"):
        list(plan.batches(range(100), workers=0, pin=False))


def test_damaged_stored_features_are_left_out(shop, caplog):
    plan = shop.training_set(shop.corpus(shop.cuts("u", [1, 1, 1]))).plan(3, 0)
    [file] = shop.work.rglob("*.lca")
    file.write_bytes(bytes(100) + file.read_bytes()[100:-100])
    assert ids(shop.epoch(plan)) == ["u-1"]
    assert "damaged features" in caplog.text
    assert "cut short" in caplog.text


@pytest.mark.parametrize("stored", [True, False])
def test_pauses_and_noise_examples_keep_the_speech_and_the_cap(common, stored):
    shop, corpus = common
    plain = shop.epoch(shop.training_set(corpus, stored=stored).plan(8, 0))
    speech = {name: row[:n] for batch in plain for name, row, n in zip(batch.ids, batch.inputs, batch.lengths)}
    batches = shop.epoch(shop.training_set(corpus, stored=stored, augment=PAUSES).plan(8, 0))
    assert sorted("+".join(name for name in ids(batches) if name != NOISE_ONLY).split("+")) == sorted(speech)
    assert 3 <= ids(batches).count(NOISE_ONLY) <= 5
    gaps = []
    for batch in batches:
        assert plain_features(batch)[0][..., 0].numel() <= 800
        for name, row, tokens, count in zip(batch.ids, batch.inputs, batch.tokens.tolist(), batch.token_lengths):
            names = [] if name == NOISE_ONLY else name.split("+")
            assert tokens[:count] == [token for each in names for token in spelled(each)]
            starts = [row.numpy().tobytes().index(speech[each].numpy().tobytes()) // row[0].nbytes for each in names]
            if len(names) == 2:
                gaps.append((starts[1] - starts[0] - len(speech[names[0]])) / (100 if stored else 16000))
    assert len(gaps) >= 9
    assert 0 <= min(gaps) < 0.5 < max(gaps) <= 1


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("world_size", [1, 2, 7])
def test_t4_each_dev_utterance_is_on_one_rank_even_if_unreadable(shop, stored, world_size):
    corpus = shop.corpus(shop.cuts("u", [1]), dev=[shop.cuts("a", [0.02, 4, 1, 1, 6]), shop.cuts("b", [1])])
    (shop.folder / "b-0.wav").unlink()
    features, found = shop.features(corpus, SPEEDS, stored), []
    for rank in range(world_size):
        for batch in dev_batches(corpus, features, shop.tokenizer, 3, rank, world_size, max_seconds=5):
            found += zip(batch.ids, batch.texts, plain_features(batch)[1].tolist(), batch.tokens.tolist())
            assert len(batch.ids) == 1 or plain_features(batch)[0][..., 0].numel() <= 300
    expected = [("a-0", "a", 2), ("a-1", "b", 400), ("a-2", "c", 100), ("a-3", "d", 100), ("b-0", "a", 0)]
    assert sorted(found) == [(name, text, frames, spelled(name)) for name, text, frames in expected]


def test_hours_leave_out_speed_copies_and_what_is_too_long(shop):
    cuts = shop.cuts("u", [1, 2, 40]) + shop.cuts("u_sp0.9", [1 / 0.9, 2 / 0.9])
    [index] = shop.features(shop.corpus(cuts), [1.0], False).train
    assert hours_of_speech(index, LoaderConfig()) == pytest.approx([3 / 3600, 6 / 3600], rel=1e-3)
