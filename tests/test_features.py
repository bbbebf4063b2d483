import lhotse
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from asr_recipe.errors import UserError
from asr_recipe.features import PADDING, Fbank


def alone(fbank, samples):
    features, lengths = fbank(samples[None], torch.tensor([len(samples)]))
    assert lengths.tolist() == [features.shape[1]] == [fbank.num_frames(len(samples))]
    return features[0]


def noise(count):
    return 0.1 * torch.randn(count, generator=torch.Generator().manual_seed(count))


def test_matches_the_reference_values(reference):
    inputs = load_file(reference / "zipformer" / "inputs.safetensors")
    for number in range(7):
        features = alone(Fbank(), inputs[f"utt{number}.waveform"] / 32768)
        torch.testing.assert_close(features, inputs[f"utt{number}.features"], atol=5e-3, rtol=0)


@pytest.mark.parametrize("rate", [8000, 16000])
@pytest.mark.parametrize("count", [400, 879, 880, 881, 12345])
def test_matches_lhotse(rate, count):
    theirs = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=rate)).extract(noise(count).numpy(), rate)
    np.testing.assert_allclose(alone(Fbank(rate), noise(count)), theirs, atol=5e-3)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_an_utterance_does_not_depend_on_its_batch_or_padding(rate):
    fbank, clips = Fbank(rate), [noise(count) for count in (0, 1, 39, 40, 79, 80, 100, 119, 121, 800, 4001, 4079, 4080)]
    features, lengths = fbank(
        pad_sequence(clips, batch_first=True, padding_value=0.7), torch.tensor(list(map(len, clips)))
    )
    for row, length, clip in zip(features, lengths, clips):
        torch.testing.assert_close(row[:length], alone(fbank, clip), atol=1e-3, rtol=0)
        assert (row[length:] == PADDING).all()


@pytest.mark.parametrize("count", [80, 100, 119, 240, 401])
def test_tiny_inputs_are_mirrored_as_often_as_needed(count):
    fbank, samples = Fbank(), noise(count)
    windows = torch.from_numpy(np.pad(samples.numpy(), (120, 400), mode="symmetric")).unfold(0, 400, 160)
    expected = fbank.of_windows(windows[: (count + 80) // 160])
    torch.testing.assert_close(alone(fbank, samples), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", [0, 1, 79])
def test_less_than_half_a_frame_gives_none(count):
    assert alone(Fbank(), noise(count)).shape == (0, 80)


def test_silence_gives_the_floor():
    torch.testing.assert_close(alone(Fbank(), torch.zeros(800)), torch.full((5, 80), -15.942385))


def test_autocast_does_not_change_features():
    expected = alone(Fbank(), noise(4000))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(alone(Fbank(), noise(4000)), expected)


def test_a_rate_without_whole_windows_is_refused():
    with pytest.raises(UserError, match="sample_rate=22050"):
        Fbank(22050)
