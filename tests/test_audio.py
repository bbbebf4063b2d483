import numpy as np
import pytest
import soundfile

from asr_recipe.audio import read_audio
from asr_recipe.errors import UserError


def tone(hertz, rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_any_rate_gives_the_same_tone(tmp_path, rate):
    soundfile.write(tmp_path / "音 (1).flac", tone(440, rate), rate)
    samples = read_audio(tmp_path / "音 (1).flac", 16000)
    assert samples.dtype == np.float32 and samples.shape == (16000,)
    np.testing.assert_allclose(samples[500:-500], tone(440, 16000)[500:-500], atol=1e-3)


def test_channels_and_spans_equal_slices(tmp_path):
    rng = np.random.default_rng(0)
    stereo = rng.uniform(-1, 1, (8000, 2)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", stereo, 8000, "FLOAT")
    for first, count in rng.integers(0, 8000, (20, 2)):
        for channel, expected in (0, stereo[:, 0]), (1, stereo[:, 1]), (None, stereo.mean(axis=1)):
            samples = read_audio(tmp_path / "a.wav", 8000, channel, first / 8000, count / 8000)
            np.testing.assert_array_equal(samples, expected[first : first + count])


def test_a_file_without_samples_is_empty(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(0), 44100)
    assert read_audio(tmp_path / "a.wav", 16000).shape == (0,)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("absent.wav", {}, "No such file"),
        ("folder", {}, "Is a directory"),
        ("text.wav", {}, "damaged"),
        ("text.raw", {}, "damaged"),
        ("nan.wav", {}, "NaN"),
        ("good.wav", {"channel": 1}, "no channel 1"),
        ("good.wav", {"start": 2.0}, "no audio at 2 s"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, name, options, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "text.raw").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", np.full(10, np.nan), 16000, "FLOAT")
    soundfile.write(tmp_path / "good.wav", tone(440, 16000), 16000)
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read_audio(tmp_path / name, 16000, **options)
