import gzip
import json
import logging

import pytest

from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.data.vocabulary import prepare_vocabulary, sample_texts
from asr_recipe.errors import UserError
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.vocabulary import VocabConfig


def write_cuts(path, texts):
    path.parent.mkdir(exist_ok=True)
    with gzip.open(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps({"id": "u", "supervisions": [{"text": text}]}) + "\n" for text in texts)
    return path


@pytest.fixture
def corpus(tmp_path):
    write_cuts(tmp_path / "shar/cuts.000000.jsonl.gz", ["cd"])
    write_cuts(tmp_path / "shar/cuts.000001.jsonl.gz", ["e", None])
    train = [write_cuts(tmp_path / "train.jsonl.gz", ["a b"]), tmp_path / "shar"]
    dev = {"dev": write_cuts(tmp_path / "dev.jsonl.gz", ["z"])}
    return PreparedCorpus("key", tmp_path, 16000, train, dev, {}, None, [], {}, "key")


def test_the_vocabulary_comes_from_every_training_source_once_for_each_setting(tmp_path, corpus, caplog):
    caplog.set_level(logging.INFO)
    upper = prepare_vocabulary(corpus, VocabConfig("char", None), TextConfig(), tmp_path)
    lower = prepare_vocabulary(corpus, VocabConfig("char", None), TextConfig("lower"), tmp_path)
    assert (upper.alphabet, lower.alphabet) == (set("▁ABCDE"), set("▁abcde"))
    assert "already done" not in caplog.text
    corpus.train[0].unlink()
    assert prepare_vocabulary(corpus, VocabConfig("char", None), TextConfig(), tmp_path).key == upper.key
    assert "already done" in caplog.text


def test_d8_an_existing_tokenizer_is_checked_again_when_it_changes(tmp_path, corpus):
    path = tmp_path / "tokens.txt"
    config = VocabConfig(model=str(path))
    path.write_text("<blk> 0\n<unk> 1\nA 2\nB 3\nC 4\nD 5\nE 6\n")
    assert prepare_vocabulary(corpus, config, TextConfig(), tmp_path).encode("ab") == [2, 3]
    path.write_text(path.read_text().lower())
    for _ in range(2):  # a refusal leaves nothing that a second run would take as done
        with pytest.raises(UserError, match=r"tokens\.txt.*text\.case=lower"):
            prepare_vocabulary(corpus, config, TextConfig(), tmp_path)


def test_a_large_corpus_is_sampled_evenly_and_repeatably(tmp_path):
    manifest = write_cuts(tmp_path / "train.jsonl.gz", map(str, range(3000)))
    sample = sample_texts([manifest], limit=300)
    assert sample == sample_texts([manifest], limit=300)
    assert len(set(sample)) == 300
    assert 120 < sum(int(text) >= 1500 for text in sample) < 180
