import logging
from itertools import pairwise

import lhotse
import numpy as np
import pytest
from lhotse.recipes import prepare_librispeech

from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.corpora.demo import archive_path
from asr_recipe.data.corpora.sources import fetch_corpus
from asr_recipe.data.cuts import load_samples
from asr_recipe.errors import UserError


@pytest.mark.parametrize("name", ["librispeech", "aishell"])
def test_demo(space, name, caplog):
    corpus = space.prepare(name=name, demo=True)
    train, dev, test = map(space.cuts, [*corpus.train, *corpus.dev.values(), *corpus.test.values()])
    assert (len(train), len(dev), len(test), corpus.missing_parts) == (480, 40, 100, [])
    assert archive_path(name).stat().st_size < 2_000_000
    seen = {cut.supervisions[0].text for cut in train.values()}
    for cut in [*dev.values(), *test.values()]:
        said = cut.supervisions[0]
        words = said.alignment["word"]
        assert said.text not in seen and "".join(word.symbol for word in words) == said.text.replace(" ", "")
        assert all(a.start < a.end <= b.start + 0.002 for a, b in pairwise(words))
        loud = np.flatnonzero(np.abs(load_samples(cut, 16000)) > 0.02) / 16000
        assert words[0].start - 0.02 < loud[0] < words[0].end and words[-1].start < loud[-1] < words[-1].end + 0.03
    with caplog.at_level(logging.INFO):
        fetch_corpus(CorpusConfig(name, demo=True), space.work)
    assert "already done" in caplog.text


@pytest.mark.parametrize("root", ["corpora", "corpora/LibriSpeech"])
def test_librispeech_equals_lhotses_recipe(space, test_data, root):
    corpus = space.prepare(name="librispeech", root=str(test_data / root))
    assert corpus.missing_parts == ["train-clean-360", "train-other-500", "dev-clean"]
    ours = {"train-clean-100": corpus.train[0], **corpus.dev, **corpus.test}
    theirs = prepare_librispeech(test_data / "corpora/LibriSpeech")
    assert ours.keys() == theirs.keys()
    for part, manifest in ours.items():
        lhotse.validate(lhotse.load_manifest(manifest))
        said = [cut.supervisions[0] for cut in space.cuts(manifest).values()]
        expected = theirs[part]["supervisions"]
        assert {s.id: (s.text, s.speaker, s.duration) for s in said} == {
            s.id: (s.text, s.speaker, s.duration) for s in expected
        }


def test_librispeech_parts(space, test_data):
    settings = {"name": "librispeech", "root": str(test_data / "corpora")}
    corpus = space.prepare(parts=["train-clean-100", "dev-other"], **settings)
    assert (corpus.missing_parts, list(corpus.test)) == ([], ["test-clean", "test-other"])
    with pytest.raises(UserError, match=r"corpus\.parts=train-clean-10 is not one of"):
        space.prepare(parts="train-clean-10", **settings)
    with pytest.raises(UserError, match="none of LibriSpeech's training parts"):
        space.prepare(parts="train-other-500", **settings)


def test_partial_aishell_with_noise(space, test_data):
    corpora = test_data / "corpora"
    corpus = space.prepare(name="aishell", root=str(corpora / "data_aishell"), noise=str(corpora / "noise"))
    assert [len(space.cuts(path)) for path in (corpus.train[0], corpus.dev["dev"], corpus.test["test"])] == [40, 5, 5]
    assert corpus.missing_parts == ["the audio of 21452 transcribed utterances"]
    noise = space.cuts(corpus.noise).values()
    assert all(cut.duration <= 10 and not cut.supervisions and load_samples(cut, 16000).any() for cut in noise)
    assert sum(cut.duration for cut in noise) == pytest.approx(112, abs=1)


def test_d4_in_librispeechs_layout(space):
    for number in range(6):
        space.audio(f"train-clean-5/1/2/1-2-{number}.flac")
    space.text("train-clean-5/1/2/._1-2.trans.txt", "\0")
    space.text("train-clean-5/1/2/1-2.trans.txt", "1-2-0 A\n\n1-2-1 B\n1-2-2 C\n1-2-3 D\n1-2-4\n1-2-9 E\n")
    corpus = space.prepare(name="librispeech", root=str(space.folder), parts="train-clean-5")
    assert dict(space.reasons(corpus)) == {
        "": "blank line",
        "1-2-4": "no transcript",
        "1-2-5": "no transcript",
        "1-2-9": "text without audio",
    }
    assert (len(space.cuts(corpus.train[0])), len(space.cuts(corpus.dev["dev"]))) == (3, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "librispeech", "root": "absent"}, "corpus.root=absent: no such folder"),
        ({"name": "aishell", "root": "."}, "is not AISHELL-1"),
        ({"name": "aishell", "demo": True, "noise": "absent"}, "corpus.noise=absent: no such folder"),
        ({"name": "aishell", "demo": True, "train": "a.tsv"}, "add recipe=custom"),
        ({"name": "librispeech", "demo": True, "root": "."}, "the demo takes no corpus.root"),
        ({}, "corpus.train is not set"),
        ({"train": "absent.tsv"}, "absent.tsv: no such file"),
        ({"train": "."}, "is not a TSV or CSV table"),
    ],
)
def test_mistakes_stop_before_anything_is_written(space, monkeypatch, settings, message):
    monkeypatch.chdir(space.folder)
    with pytest.raises(UserError, match=message):
        fetch_corpus(CorpusConfig(**settings), space.work)
    assert not space.work.exists()
