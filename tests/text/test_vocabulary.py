import logging
import random

import pytest

from asr_recipe.errors import UserError
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer
from asr_recipe.text.vocabulary import VocabConfig, check_coverage, train_tokenizer

_generator = random.Random(0)
_words = ["".join(_generator.choices("abcdefghijklmnop", k=_generator.randint(2, 7))) for _ in range(150)]
HANZI = [chr(0x4E00 + i) for i in range(600)]  # from the commonest to the rarest
ENGLISH = [" ".join(_generator.choices(_words, k=6)) for _ in range(200)]
CHINESE = ["".join(HANZI)] + [" ".join(HANZI[: 400 - i][-15:] + HANZI[:5]) for i in range(300)]
KINDS = [VocabConfig("bpe", 700), VocabConfig("char_bpe", 700), VocabConfig("char", None)]


@pytest.mark.parametrize("config", KINDS, ids=lambda config: config.kind)
@pytest.mark.parametrize("texts", [ENGLISH, CHINESE, ENGLISH + CHINESE, ["a"], ["你"], ["नमस्ते दुनिया", "ab " * 3000]])
def test_training_text_comes_back_and_training_repeats(tmp_path, config, texts):
    policy = TextConfig()
    trained = train_tokenizer(texts, config, policy, tmp_path)
    tokenizer = Tokenizer.load(tmp_path / "bpe.model", policy)
    assert tokenizer.pieces[:3] == ["<blk>", "<sos/eos>", "<unk>"]
    assert tokenizer.size <= (config.size or 1000)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_many(texts)] == [policy.normalise(t) for t in texts]
    assert trained.key == tokenizer.key == train_tokenizer(texts, config, policy, tmp_path).key


def test_enough_text_fills_the_size_with_word_pieces(tmp_path):
    tokenizer = train_tokenizer(ENGLISH, VocabConfig("bpe", 100), TextConfig(), tmp_path)
    assert tokenizer.size == 100
    assert sum(map(len, tokenizer.encode_many(ENGLISH))) < 0.7 * sum(map(len, ENGLISH))


def test_d8_text_in_another_case_is_refused_with_the_fix(tmp_path):
    train_tokenizer(ENGLISH, VocabConfig(), TextConfig("upper"), tmp_path)
    check_coverage(Tokenizer.load(tmp_path / "bpe.model", TextConfig("upper")), ENGLISH, "it")
    with pytest.raises(UserError, match=r"100\.00%.*Set text\.case=upper to"):
        check_coverage(Tokenizer.load(tmp_path / "bpe.model", TextConfig("keep")), ENGLISH, "it")
    with pytest.raises(UserError, match=r"Set text\.punctuation=remove to"):
        check_coverage(Tokenizer.load(tmp_path / "bpe.model", TextConfig("upper", "keep")), ["a, b."], "it")
    with pytest.raises(UserError, match=r"such as 一.*vocab\.model=null"):
        check_coverage(Tokenizer.load(tmp_path / "bpe.model"), CHINESE, "it")


def test_d8_bytes_excuse_a_new_script_but_not_the_wrong_case(tmp_path):
    check_coverage(train_tokenizer(ENGLISH, VocabConfig("char_bpe", 400), TextConfig(), tmp_path), CHINESE, "it")
    with pytest.raises(UserError, match=r"text\.case=upper"):
        check_coverage(Tokenizer.load(tmp_path / "bpe.model", TextConfig("lower")), ENGLISH, "it")


def test_d8_a_few_unknown_characters_are_named(tmp_path, caplog):
    check_coverage(train_tokenizer(ENGLISH, VocabConfig(), TextConfig(), tmp_path), [*ENGLISH, "é"], "it")
    assert "such as É" in caplog.text


def test_d9_too_little_text_gives_a_smaller_vocabulary(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    tokenizer = train_tokenizer(["yes", "no"], VocabConfig("bpe", 500), TextConfig(), tmp_path)
    assert f"only {tokenizer.size} of vocab.size=500" in caplog.text


@pytest.mark.parametrize("kind", ["bpe", "char_bpe", "char"])
def test_d9_the_rarest_characters_are_spelled_in_bytes(tmp_path, caplog, kind):
    caplog.set_level(logging.INFO)
    tokenizer = train_tokenizer(CHINESE, VocabConfig(kind, 500), TextConfig(), tmp_path)
    assert tokenizer.size <= 500
    assert HANZI[0] in tokenizer.pieces and HANZI[-1] not in tokenizer.pieces
    assert tokenizer.decode(tokenizer.encode(CHINESE[0])) == CHINESE[0]
    assert "spelled in bytes" in caplog.text


def test_d9_a_size_too_small_even_for_bytes_names_one_that_works(tmp_path):
    with pytest.raises(UserError, match=r"vocab\.size=10 cannot hold the 17 .* set vocab\.size=20"):
        train_tokenizer(ENGLISH, VocabConfig("bpe", 10), TextConfig(), tmp_path)
    assert train_tokenizer(ENGLISH, VocabConfig("bpe", 20), TextConfig(), tmp_path).size == 20


@pytest.mark.parametrize("config", KINDS[1:], ids=lambda config: config.kind)
@pytest.mark.parametrize(
    ("policy", "expected"),
    [(TextConfig(), "我爱NEW YORK你呢"), (TextConfig("keep", "keep"), "我爱New York,你呢?")],
)
def test_d10_mandarin_and_english_in_one_sentence(tmp_path, config, policy, expected):
    sentence = "我 爱 New York，你呢？"
    tokenizer = train_tokenizer([sentence] * 50 + ENGLISH, config, policy, tmp_path)
    assert tokenizer.decode(tokenizer.encode(sentence)) == expected
    character, word = tokenizer.encode("爱"), tokenizer.encode("York")
    assert len(character) == 1
    assert tokenizer.encode("爱爱York爱 York York") == character * 2 + word + character + word * 2


def test_impossible_settings_are_refused(tmp_path):
    for options in ({"kind": "word"}, {"size": 0}, {"size": None}, {"kind": "char_bpe", "size": 200}):
        with pytest.raises(UserError, match=r"vocab\."):
            VocabConfig(**options)
    with pytest.raises(UserError, match="no text"):
        train_tokenizer(["", "..."], VocabConfig(), TextConfig(), tmp_path)
