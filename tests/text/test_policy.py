import itertools
import random

import pytest

from asr_recipe.errors import UserError
from asr_recipe.text.policy import TextConfig, split_words

POLICIES = [TextConfig(*choice) for choice in itertools.product(["upper", "lower", "keep"], ["remove", "keep"])]


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("  Hello,\tworld!\r\n", "HELLO WORLD"),
        ("“Don’t,” she said—'twice'.", "DON'T SHE SAID TWICE"),
        ("well-known and/or AT&T", "WELL KNOWN AND OR AT&T"),
        ("3.5 or 1,000 at 10:30, (-4) and .5; 50% of $2.", "3.5 OR 1,000 AT 10:30 -4 AND .5 50% OF $2"),
        ("wait...5 of COVID-19", "WAIT 5 OF COVID 19"),
        ("ｆｕｌｌ　ｗｉｄｔｈ ﬁne cafe\u0301", "FULL WIDTH FINE CAFÉ"),
        ("\ufeffsoft\xadly", "SOFTLY"),
        ("甲 ａ 联赛， 温度 -3.5 度。", "甲A联赛温度-3.5度"),
        ("これ は テスト です", "これはテストです"),
        ("안녕 하세요!", "안녕 하세요"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
        ("ที่นี่ ดี", "ที่นี่ ดี"),
        ("می\u200cخواهم", "می\u200cخواهم"),
        ("a <blk> b<UNK>c <sos/eos> d▁e", "A B C D E"),
        ("?! …", ""),
    ],
)
def test_default_policy(raw, expected):
    assert TextConfig().normalise(raw) == expected


def test_case_and_punctuation_are_separate_choices():
    assert TextConfig("keep", "keep").normalise("Hi, Bob’s 猫 。") == "Hi, Bob's猫。"
    assert TextConfig("lower", "keep").normalise("Hi, Bob!") == "hi, bob!"
    assert TextConfig("keep", "remove").normalise("Hi, Bob!") == "Hi Bob"


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_normalising_twice_changes_nothing(policy):
    generator = random.Random(0)
    awkward = [*"aZ19 .,-:/%&'’_<>你かßİΐŉΣǅ½…´¨\u0301\u3099\u309b\u0345\u200b\xad\u200d", "<blk>", "blk", " "]
    for _ in range(3000):
        parts = generator.choices([*awkward, chr(generator.randrange(0x10000))], k=generator.randrange(8))
        once = policy.normalise("".join(parts))
        assert policy.normalise(once) == once, parts


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_spaces_in_chinese_do_not_matter(policy):
    assert policy.normalise("甲 A 联赛 ， 很 好") == policy.normalise("甲A联赛，很好")


def test_each_cjk_character_is_a_word():
    assert split_words("我用NEW YORK的𠮷3.5") == ["我", "用", "NEW", "YORK", "的", "𠮷", "3.5"]


def test_a_mistyped_choice_is_named():
    with pytest.raises(UserError, match=r"text\.case=Upper"):
        TextConfig(case="Upper")
