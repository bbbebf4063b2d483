import shutil

import pytest

from asr_recipe.data.cuts import load_samples
from asr_recipe.errors import UserError


def test_segments_speakers_and_paths_from_the_recipe_folder(space):
    samples = space.audio("audio/call.wav", 3, channels=2)
    space.text("data/train/wav.scp", "call audio/call.wav\r\ncall audio/other.wav\r\n")
    spans = "a call 0 1 1\nb call 1 -1\nc call 2 3.2 0\nd lost 0 1\ne call 0 1\nsp0.9-a call 0 1\nf call 1 2"
    space.text("data/train/segments", spans)
    space.text("data/train/text", "\ufeffa one  two\nb\nc three\nd four\nsp0.9-a one two\nf five\n")
    space.text("data/train/utt2spk", "a ann\nsp0.9-a sp0.9-ann\n")
    corpus = space.prepare(str(space.folder / "data/train"))
    cuts = space.cuts(corpus.train[0])
    assert list(cuts) == ["a", "b", "c", "a_sp0.9", "f"]
    assert (cuts["a"].supervisions[0].speaker, cuts["b"].supervisions[0].text) == ("ann", "")
    for id, expected in ("a", samples[:16000, 1]), ("b", samples[16000:].mean(axis=1)), ("c", samples[32000:, 0]):
        assert (load_samples(cuts[id], 16000) == expected).all()
    assert dict(space.reasons(corpus)) == {"call": "duplicate id", "d": "text without audio", "e": "no transcript"}


def test_commands_run_only_when_allowed_and_only_once(space):
    space.audio("k/a.wav")
    space.text("k/wav.scp", "a echo >> ../runs; cat a.wav |\nb echo broken >&2; false |\n")
    space.text("k/text", "a one\nb two\n")
    folder = str(space.folder / "k")
    with pytest.raises(UserError, match=r"wav\.scp:1: .*corpus\.allow_commands=true"):
        space.prepare(folder)
    assert not (space.folder / "runs").exists()

    corpus = space.prepare(folder, allow_commands=True)
    assert corpus == space.prepare(folder, allow_commands=True)
    assert (space.folder / "runs").read_text() == "\n"
    assert "broken" in space.report(corpus)["sets"]["train"]["unusable"][0]["detail"]
    assert space.cuts(corpus.train[0])["a"].recording.sources[0].type == "file"

    changed = space.audio("k/a.wav", 2)[:, 0]
    corpus = space.prepare(folder, allow_commands=True)
    assert (load_samples(space.cuts(corpus.train[0])["a"], 16000) == changed).all()


def test_a_failed_command_is_tried_again_and_a_lost_output_is_made_again(space):
    expected = space.audio("k/a.wav")[:, 0]
    space.text("k/wav.scp", "a cat a.wav |\nb sh <../tool.sh |\n")
    space.text("k/text", "a one\nb two\n")

    def cuts():
        return space.cuts(space.prepare(str(space.folder / "k"), allow_commands=True).train[0])

    assert list(cuts()) == ["a"]
    space.text("tool.sh", "cat a.wav")
    assert list(cuts()) == ["a", "b"]
    shutil.rmtree(space.work / "data/command-audio")
    assert (load_samples(cuts()["b"], 16000) == expected).all()


def test_an4(space, test_data):
    an4 = test_data / "corpora/an4"
    corpus = space.prepare(str(an4 / "train"), dev=None, test=str(an4 / "test"))
    manifests = corpus.train[0], corpus.dev["dev"], corpus.test["test"]
    train, dev, test = ([cut.supervisions[0] for cut in space.cuts(path).values()] for path in manifests)
    assert (len(test), sum(len(said.text.split()) for said in test)) == (130, 773)
    assert len(train) + len(dev) == 948 and 0.03 < len(dev) / 948 < 0.08
    assert not {said.speaker for said in train} & {said.speaker for said in dev}
