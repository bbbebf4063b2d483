import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asr_recipe.data.feeding.augment import AugmentConfig, Augmenter, warp_time
from asr_recipe.data.feeding.batch import Example, collate
from asr_recipe.errors import UserError
from asr_recipe.features import PADDING, length_mask

OFF = {"noise_probability": 0, "warp_probability": 0, "mask_probability": 0}


def batch_of(lengths, *bins):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(-5 if bins else 0, 2 if bins else 0.1, (n, *bins)).astype(np.float32) for n in lengths]
    batch = collate([Example("u", each, np.zeros(0)) for each in inputs], 16000)
    batch.noise = torch.from_numpy(rng.normal(0, 1, (777, *bins)).astype(np.float32))
    return batch


def augmented(batch, seed=1, **config):
    return Augmenter(AugmentConfig(**config), 16000, "cpu")(batch, seed)[0]


def test_time_warp_equals_bicubic_interpolation_of_each_side():
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 400, 30)
    split, moved = rng.integers(1, lengths), rng.integers(1, lengths)
    features = batch_of(lengths, 80).inputs
    warped = warp_time(features, *(torch.from_numpy(each)[:, None] for each in (lengths, split, moved)))
    for row, result, length, old, new in zip(features, warped, lengths, split, moved):
        sides = (row[:old], new), (row[old:length], length - new)
        expected = [F.interpolate(side[None, None], (size, 80), mode="bicubic")[0, 0] for side, size in sides]
        torch.testing.assert_close(result[:length], torch.cat(expected), atol=2e-3, rtol=0)


def test_time_warp_moves_frames_by_up_to_its_reach_and_skips_short_utterances():
    batch = batch_of([161] + [400] * 100, 80)
    batch.inputs[1:] = torch.arange(400.0)[:, None]
    features = augmented(batch, **OFF | {"warp_probability": 0.9})
    shift = (features - batch.inputs).abs().amax((1, 2))
    assert shift[0] == 0
    assert 70 < shift.max() < 81
    assert 0.8 < (shift[1:] > 0).float().mean() < 0.97


def test_masks_follow_each_utterance_s_own_length_and_mean():
    batch = batch_of([100] * 200 + [1000], 80)
    features, original = augmented(batch, **OFF | {"mask_probability": 1})[:200, :100], batch.inputs[:200, :100]
    changed = features != original
    torch.testing.assert_close(features[changed], original.mean((1, 2), keepdim=True).expand_as(original)[changed])
    frames, bins = changed.all(2).sum(1), changed.all(1).sum(1)
    assert (frames.min(), frames.max()) == (0, 14)  # one mask, narrower than 15% of 100 frames
    assert frames.float().mean() == pytest.approx(7, abs=1)
    assert bins.max() <= 52
    assert bins.float().mean() == pytest.approx(23.5, abs=2)  # two of 13 on average, less their overlap


def test_long_utterances_get_several_time_masks():
    batch = batch_of([2000] * 30, 80)
    masked = (augmented(batch, **OFF | {"mask_probability": 1, "frequency_masks": 0}) != batch.inputs).all(2)
    assert (masked[:, 1:] & ~masked[:, :-1]).sum(1).max() == 3
    assert masked.sum(1).float().mean() == pytest.approx(145, abs=25)


def test_noise_is_added_to_half_at_the_stated_ratio():
    batch = batch_of(np.random.default_rng(0).integers(20, 100, 200), 80)
    features = augmented(batch, **OFF | {"noise_probability": 0.5})
    speech, mixed = (each.double().exp().sum((1, 2)) for each in (batch.inputs, features))
    noisy = mixed / speech > 1.001
    snr = 10 * (speech / (mixed - speech))[noisy].log10()
    assert 80 < noisy.sum() < 120
    assert 9.99 < snr.min() < 11
    assert 19 < snr.max() < 20.01
    torch.testing.assert_close(features[~noisy], batch.inputs[~noisy])


@pytest.mark.parametrize(("lengths", "bins"), [([0, 1, 6, 162, 500], [80]), ([0, 1, 800, 40000], [])])
def test_the_seed_alone_decides_and_nothing_else_changes(lengths, bins):
    batch, state = batch_of(lengths, *bins), torch.get_rng_state()
    augmenter, inputs = Augmenter(AugmentConfig(), 16000, "cpu"), batch.inputs.clone()
    (first, frames), (other, _), (again, _) = (augmenter(batch, seed) for seed in (1, 2, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.isfinite().all()
    assert (first[~length_mask(frames, first.shape[1])] == PADDING).all()
    assert torch.equal(batch.inputs, inputs)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_part_can_be_turned_off():
    batch = batch_of([300, 200], 80)
    assert torch.equal(augmented(batch, seed=None), batch.inputs)
    assert torch.equal(augmented(batch, **OFF), batch.inputs)
    assert torch.equal(
        augmented(batch, noise_probability=0, time_warp=0, frequency_masks=0, time_masks=0), batch.inputs
    )
    widths = {"frequency_mask_width": 0, "time_mask_width": 0}
    assert torch.equal(augmented(batch, noise_probability=0, time_warp=0, **widths), batch.inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "bins"), [([9, 162, 500], [80]), ([800, 40000], [])])
def test_the_host_never_waits_for_the_device(lengths, bins):
    augmenter, batch = Augmenter(AugmentConfig(), 16000, "cuda"), batch_of(lengths, *bins).pin_memory()
    first = augmenter(batch.to("cuda"), 1)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = augmenter(batch.to("cuda"), 1)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, again)
    torch.testing.assert_close(augmenter(batch.to("cuda"), None)[0].cpu(), augmented(batch, None), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "setting", [{"speeds": []}, {"speeds": [1, 1]}, {"noise_snr": [20, 10]}, {"join_fraction": 2}, {"time_warp": -1}]
)
def test_bad_settings_name_their_key(setting):
    with pytest.raises(UserError, match=f"augment.{next(iter(setting))}="):
        AugmentConfig(**setting)
