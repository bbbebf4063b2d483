import numpy as np
import pytest
import soundfile

from asr_recipe.audio import read_audio
from asr_recipe.data.manifests.audio_checks import decode_whole
from asr_recipe.errors import UserError
from asr_recipe.inference.sources import blocks_of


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


def test_an_mp3_in_blocks_equals_it_whole(tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.1, 44100)
    soundfile.write(tmp_path / "a.mp3", samples, 44100)
    blocks = np.concatenate(list(blocks_of(tmp_path / "a.mp3", 44100, seconds=0.1)))
    np.testing.assert_allclose(blocks, soundfile.read(tmp_path / "a.mp3")[0], atol=1e-6)


def test_a_flac_file_that_does_not_state_its_length(tmp_path):
    path = tmp_path / "piped.flac"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 20001), 8000)
    samples, info, data = read_audio(path, 8000), decode_whole(str(path)), bytearray(path.read_bytes())
    data[22:26] = bytes(4)  # the count of samples in STREAMINFO
    path.write_bytes(data)
    np.testing.assert_array_equal(read_audio(path, 8000), samples)
    np.testing.assert_array_equal(read_audio(path, 8000, start=1, duration=0.5), samples[8000:12000])
    np.testing.assert_array_equal(np.concatenate(list(blocks_of(path, 8000, seconds=0.1))), samples)
    assert decode_whole(str(path)) == info
