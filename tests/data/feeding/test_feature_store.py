import logging
import shutil

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, LilcomChunkyWriter, NumpyFilesWriter

from asr_recipe.data.feeding import extraction, feature_store, workers
from asr_recipe.errors import UserError

SPEEDS = [0.9, 1.0, 1.1]
LILCOM_ERROR = 1 / 64 + 5e-3


def lhotse_features(cut, rate=16000):
    return cut.compute_features(lhotse.Fbank(lhotse.FbankConfig(sampling_rate=rate)))


def with_features(shop, cuts, storage=LilcomChunkyWriter, **options):
    extractor = lhotse.Fbank(lhotse.FbankConfig(**options))
    return cuts.compute_and_store_features(extractor, shop.folder / "theirs", storage_type=storage, progress_bar=False)


def stored_bytes(features):
    return sum(file.stat().st_size for file in features.train[0].folder.parent.rglob("*.lca"))


@pytest.mark.parametrize("rate", [8000, 16000])
def test_lhotse_reads_what_is_stored(shop, rate):
    cuts = shop.cuts("u", [0.15, 1.234, 5.6], rate)
    index = shop.features(shop.corpus(cuts, rate=rate), SPEEDS).train[0]
    stored = list(CutSet.from_file(index.folder / "cuts.jsonl.gz"))
    assert [cut.id for cut in stored] == [index.name(item) for item in range(9)]
    for item, cut in enumerate(stored):
        lhotse.validate(cut)
        np.testing.assert_array_equal(cut.load_features(), index.load(item))
    for number, cut in enumerate(cuts):
        np.testing.assert_allclose(index.load(3 * number + 1), lhotse_features(cut, rate), atol=LILCOM_ERROR)


def test_speed_perturbation_matches_lhotse(shop):
    cuts = shop.cuts("u", [1.0])
    index = shop.features(shop.corpus(cuts), SPEEDS).train[0]
    for item, speed in enumerate(SPEEDS):
        theirs = lhotse_features(cuts[0].perturb_speed(speed))
        assert np.abs(index.load(item) - theirs)[:, :70].mean() < 0.02  # resamplers differ in the top bins


def test_d1_other_rates_are_resampled(shop):
    index = shop.features(shop.corpus(shop.cuts("a", [1], 8000) + shop.cuts("b", [1], 44100))).train[0]
    assert index.load(0).shape == index.load(1).shape == (100, 80)


@pytest.mark.parametrize("stored", [True, False])
def test_mixed_cuts_and_speed_copies(shop, stored):
    first, second = shop.cuts("u", [1, 0.5])
    cuts = CutSet.from_cuts([first.append(second), first.with_id("u_sp0.9")])
    index = shop.features(shop.corpus(cuts), SPEEDS, stored).train[0]
    assert (index.speeds, index.frames.tolist(), index.texts[0]) == ([1.0], [[150], [100]], b"a b")
    assert index.seconds == pytest.approx([1.5, 0.9])
    assert len(index.load(0)) == (150 if stored else 24000)


def test_d2_a_shard_gives_the_cut_s_own_channel(shop):
    soundfile.write(shop.folder / "call.wav", np.tile([0.25, -0.5], (8000, 1)), 16000)
    cut = lhotse.Recording.from_file(shop.folder / "call.wav").to_cut().to_mono()[1]
    cut.supervisions = [lhotse.SupervisionSegment("call", "call", 0, 0.5, channel=1, text="a")]
    (shar := shop.folder / "shar").mkdir()
    CutSet.from_cuts([cut]).to_shar(shar, {"recording": "flac"})
    np.testing.assert_allclose(shop.features(shop.corpus(shar)).train[0].load(0), -0.5, atol=1e-4)


def test_a_second_call_does_nothing_even_after_a_move(shop, caplog):
    corpus = shop.corpus(shop.cuts("u", [1]))
    before = shop.features(corpus).train[0].load(0)
    (shop.folder / "u-0.wav").unlink()
    shop.work = shop.work.rename(shop.folder / "moved")
    with caplog.at_level(logging.INFO):
        np.testing.assert_array_equal(shop.features(corpus).train[0].load(0), before)
    assert "already done" in caplog.text


def test_an_interrupted_run_continues(shop, monkeypatch):
    monkeypatch.setattr(feature_store, "PART_CUTS", 2)
    corpus, read, load = shop.corpus(shop.cuts("u", [0.5] * 7)), [], extraction.load_samples

    def interrupt_once(cut, rate):
        read.append(cut.id)
        if len(read) == 6:
            raise KeyboardInterrupt
        return load(cut, rate)

    monkeypatch.setattr(extraction, "load_samples", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        shop.features(corpus)
    index = shop.features(corpus).train[0]
    assert read[6:] == ["u-4", "u-5", "u-6"]
    assert [len(index.load(item)) for item in range(7)] == [50] * 7


def test_a_pool_gives_the_same_features(shop, monkeypatch):
    cuts = shop.cuts("u", np.linspace(0.3, 0.8, 9))
    alone = shop.features(shop.corpus(cuts)).train[0]
    monkeypatch.setattr(feature_store, "PART_CUTS", 1)
    monkeypatch.setattr(workers, "available_cores", lambda: 2)
    pooled = shop.features(shop.corpus(cuts)).train[0]
    assert pooled.folder != alone.folder
    for item in range(9):
        np.testing.assert_array_equal(pooled.load(item), alone.load(item))


def test_d4_a_corrupt_file_is_named_and_the_rest_goes_on(shop, caplog):
    corpus = shop.corpus(shop.cuts("u", [1, 1, 1]))
    (shop.folder / "u-1.wav").write_bytes(b"RIFF broken")
    assert shop.features(corpus).train[0].frames.tolist() == [[100], [0], [100]]
    assert "u-1.wav" in caplog.text


def test_d4_a_mostly_unusable_corpus_stops_and_works_once_repaired(shop):
    corpus = shop.corpus(shop.cuts("u", [1, 1, 1]))
    for number in (0, 1):
        (shop.folder / f"u-{number}.wav").unlink()
    with pytest.raises(UserError, match=r"(?s)2 of the 3 cuts.*u-0\.wav"):
        shop.features(corpus)
    shop.cuts("u", [1, 1, 1])
    assert shop.features(corpus).train[0].frames.all()


def test_features_and_speed_copies_in_a_manifest_are_not_made_again(shop):
    cuts = shop.cuts("u", [1, 6])
    cuts = with_features(shop, cuts + cuts.perturb_speed(0.9))
    features = shop.features(shop.corpus(cuts), SPEEDS)
    assert stored_bytes(features) == 0
    assert features.train[0].seconds.tolist() == [1, 6, 1, 6]
    for item, cut in enumerate(cuts):
        np.testing.assert_array_equal(features.train[0].load(item), cut.load_features())


def test_only_the_missing_speeds_are_computed(shop):
    cuts = with_features(shop, shop.cuts("u", [1]))
    index = shop.features(shop.corpus(cuts), SPEEDS).train[0]
    assert ["theirs" in path for path, _ in index.entry(0)["features"]] == [False, True, False]
    assert [len(index.load(item)) for item in range(3)] == [111, 100, 91]


@pytest.mark.parametrize("storage", [LilcomChunkyWriter, NumpyFilesWriter])
def test_features_without_audio_serve_whole_and_trimmed_cuts(shop, storage):
    whole = with_features(shop, shop.cuts("u", [2]), storage).drop_recordings()[0]
    cuts = CutSet.from_cuts([whole, whole.truncate(offset=0.5, duration=1)])
    index = shop.features(shop.corpus(cuts), SPEEDS).train[0]
    for item, cut in enumerate(cuts):
        np.testing.assert_allclose(index.load(item), cut.load_features(), atol=LILCOM_ERROR)
    with pytest.raises(UserError, match="no audio"):
        shop.features(shop.corpus(cuts), stored=False)


@pytest.mark.parametrize("options", [{"num_filters": 40}, {"high_freq": 4000}])
def test_features_with_other_settings_are_replaced(shop, options):
    cuts = shop.cuts("u", [1])
    index = shop.features(shop.corpus(with_features(shop, cuts, **options))).train[0]
    np.testing.assert_allclose(index.load(0), lhotse_features(cuts[0]), atol=LILCOM_ERROR)


@pytest.mark.parametrize(
    ("fields", "speeds", "stored"),
    [
        ({"recording": "flac"}, SPEEDS, False),
        ({"recording": "flac", "features": "lilcom"}, SPEEDS, False),
        ({"recording": "flac", "features": "lilcom"}, [1.0], True),
        ({"features": "numpy"}, SPEEDS, True),
    ],
)
def test_shar_shards_are_read_in_place(shop, fields, speeds, stored):
    cuts = with_features(shop, shop.cuts("u.x", [0.5, 0.6, 0.7, 0.8, 0.9]))
    (shar := shop.folder / "shar").mkdir()
    cuts.to_shar(shar, fields, shard_size=2)
    features = shop.features(shop.corpus(shar), speeds)
    index = features.train[0]
    assert (features.stored, stored_bytes(features), index.shards.tolist()) == (stored, 0, [0, 0, 1, 1, 2])
    assert index.speeds == ([1.0] if stored else SPEEDS)
    for number, cut in enumerate(cuts):
        item = number * len(index.speeds) + index.speeds.index(1.0)
        expected = cut.load_features() if stored else cut.load_audio()[0]
        np.testing.assert_allclose(index.load(item), expected, atol=LILCOM_ERROR if stored else 1e-4)


@pytest.mark.parametrize("name", ["recording.000001.tar", "cuts.000001.jsonl.gz"])
def test_a_half_copied_shard_is_named_and_works_once_whole(shop, name):
    (shar := shop.folder / "shar").mkdir()
    shop.cuts("u", [1] * 4).to_shar(shar, {"recording": "flac"}, shard_size=2)
    whole = shutil.copy(shar / name, shop.folder / name)
    (shar / name).write_bytes(whole.read_bytes()[: whole.stat().st_size // 3])
    with pytest.raises(UserError, match=name):
        shop.features(shop.corpus(shar))
    shutil.copy(whole, shar / name)
    assert shop.features(shop.corpus(shar)).train[0].frames.all()
