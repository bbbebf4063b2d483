import json
from dataclasses import replace

import numpy as np
import pytest
from lhotse import CutSet, Fbank, LilcomChunkyWriter, Recording, RecordingSet, SupervisionSegment, SupervisionSet

from asr_recipe.data.cuts import load_samples
from asr_recipe.errors import UserError


def cut_of(space, name, seconds=1.0, spans=None, channels=1):
    space.audio(f"{name}.wav", seconds, channels=channels)
    cut = Recording.from_file(space.folder / f"{name}.wav").to_cut()
    cut.supervisions = [
        SupervisionSegment(f"{name}-{n}", name, start, duration, channel, text=f"text {n}", speaker=name)
        for n, (start, duration, channel) in enumerate([(0, seconds, 0)] if spans is None else spans)
    ]
    return cut


def saved(space, cuts, name="cuts.jsonl.gz"):
    CutSet.from_cuts(cuts).to_file(space.folder / name)
    return str(space.folder / name)


@pytest.mark.parametrize("form", ["cuts.jsonl.gz", "cuts.json", "folder", "supervisions"])
def test_d5_a_long_recording_is_cut_and_a_cut_without_supervisions_is_reported(space, form):
    long = cut_of(space, "long", 9, [(0.5, 2, 0), (2, 3, 1), (6, 3, [0, 1])], channels=2)
    bare = cut_of(space, "bare", 3.6, [])
    if form.startswith("cuts"):
        train = saved(space, [long, bare], form)
    else:
        RecordingSet.from_recordings([long.recording, bare.recording]).to_file(space.folder / "x_recordings.jsonl.gz")
        SupervisionSet.from_segments(long.supervisions).to_file(space.folder / "x_supervisions.jsonl.gz")
        train = str(space.folder if form == "folder" else space.folder / "x_supervisions.jsonl.gz")
    corpus = space.prepare(train)
    cuts = space.cuts(corpus.train[0])
    assert list(cuts) == ["long-0", "long-1", "long-2"]
    for cut, said in zip(cuts.values(), long.supervisions):
        expected = long.recording.load_audio(said.channel, said.start, said.duration).mean(axis=0)
        np.testing.assert_array_equal(load_samples(cut, 16000), expected)
        assert [(s.text, s.start, s.duration) for s in cut.supervisions] == [(said.text, 0, cut.duration)]
    assert space.report(corpus)["sets"]["train"]["reasons"] == {"no transcript": {"utterances": 1, "hours": 0.001}}


def test_features_and_speed_copies_are_kept_and_copies_follow_their_original_out_of_training(space):
    cuts = [cut_of(space, f"u{n}") for n in range(4)]
    cuts += [cut.perturb_speed(0.9) for cut in cuts]
    with LilcomChunkyWriter(space.folder / "feats") as writer:
        cuts = {cut.id: cut.compute_and_store_features(Fbank(), writer) for cut in cuts}
    corpus = space.prepare(saved(space, cuts.values()), dev=None)
    (held,), train = space.cuts(corpus.dev["dev"]), space.cuts(corpus.train[0])
    assert train.keys() == cuts.keys() - {held, f"{held}_sp0.9"}
    for id, cut in train.items():
        np.testing.assert_array_equal(cut.load_features(), cuts[id].load_features())
        np.testing.assert_array_equal(load_samples(cut, 16000), cuts[id].load_audio()[0])


def test_a_cut_with_features_is_trimmed_and_needs_only_its_audio_or_its_features(space):
    with LilcomChunkyWriter(space.folder / "feats") as writer:
        long = cut_of(space, "long", 3, [(0, 1, 0), (0.5, 2, 0)]).compute_and_store_features(Fbank(), writer)
    train = saved(space, [long])
    cut = space.cuts(space.prepare(train).train[0])["long-1"]
    np.testing.assert_array_equal(cut.load_features(), long.load_features()[50:250])
    assert len(cut.supervisions) == 1

    (space.folder / "long.wav").rename(space.folder / "away.wav")
    cut = space.cuts(space.prepare(train).train[0])["long-1"]
    assert cut.has_features and not cut.has_recording
    (space.folder / "away.wav").rename(space.folder / "long.wav")
    (space.folder / "feats.lca").unlink()
    cut = space.cuts(space.prepare(train).train[0])["long-1"]
    assert not cut.has_features and len(load_samples(cut, 16000)) == 32000


def test_mixed_and_resampled_cuts(space):
    mixed = cut_of(space, "a").mix(cut_of(space, "noise", 2, []), snr=10, preserve_id="left")
    cuts = space.cuts(space.prepare(saved(space, [mixed, cut_of(space, "b").resample(8000)])).train[0])
    np.testing.assert_allclose(load_samples(cuts["a"], 16000), mixed.truncate(duration=1).load_audio()[0], atol=1e-6)
    assert len(load_samples(cuts["b"], 16000)) == 16000


def test_commands_need_permission_even_inside_a_mix(space):
    noise = cut_of(space, "noise", 1, [])
    noise.recording.sources = [replace(noise.recording.sources[0], type="command", source="cat noise.wav")]
    train = saved(space, [cut_of(space, "a").mix(noise, preserve_id="left")])
    with pytest.raises(UserError, match=r"corpus\.allow_commands=true"):
        space.prepare(train)
    cut = space.cuts(space.prepare(train, allow_commands=True).train[0])["a"]
    assert "'command'" not in str(cut.to_dict()) and len(load_samples(cut, 16000)) == 16000


def test_broken_lines_are_named(space):
    good = [json.dumps(cut_of(space, name).to_dict()) for name in "ab"]
    broken = json.dumps({"id": "c", "supervisions": [{"id": "c"}]})
    corpus = space.prepare(space.text("cuts.jsonl", "\n".join([good[0][:50], good[0], "", broken, good[1]])))
    assert space.reasons(corpus) == [("", "malformed line"), ("", "blank line"), ("c", "malformed line")]


def test_a_folder_of_several_splits_is_ambiguous(space):
    for name in "cuts_train.jsonl.gz", "cuts_test.jsonl.gz":
        saved(space, [cut_of(space, "a")], name)
    with pytest.raises(UserError, match=r"name the one you mean: cuts_test\.jsonl\.gz, cuts_train"):
        space.prepare(str(space.folder))


def test_a_shar_folder_is_passed_through(space):
    shar = space.folder / "shar"
    shar.mkdir()
    CutSet.from_cuts([cut_of(space, "a")]).to_shar(shar, {"recording": "flac"})
    other = saved(space, [cut_of(space, "b")])
    corpus = space.prepare([str(shar), other])
    assert corpus.train[0] == shar and list(space.cuts(corpus.train[1])) == ["b"]
    CutSet.from_cuts([cut_of(space, "a"), cut_of(space, "c")]).to_shar(shar, {"recording": "flac"})
    assert space.prepare([str(shar), other]).key != corpus.key
    with pytest.raises(UserError, match=r"corpus\.dev must be set"):
        space.prepare(str(shar), dev=None)
