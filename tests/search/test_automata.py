import math
import random

import pytest
import torch

from asr_recipe.errors import UserError
from asr_recipe.search.hotwords import hotword_automaton, load_hotwords
from asr_recipe.search.ngram import load_ngram, train_ngram
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer

CPU = torch.device("cpu")
PIECES = ["<blk>", "<sos/eos>", "<unk>", "▁", "A", "B", "C", "你", "好", "怠"]  # 怠 holds the byte of a no-break space
ARPA = """A title, which the format allows
\\data\\
ngram 1=7
ngram 2=3
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-0.9\t</s>
-0.4\tA\t-0.3
-0.6\tB\t-0.2
-1.5\t▁
-1.2\t<blk>
-99\t-pau-

\\2-grams:
-0.1\t<s> A\t-0.25
-0.2\tA B\t-0.05
-0.7\tB </s>

\\3-grams:
-0.01\t<s> A B

\\end\\
"""


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(PIECES, TextConfig(), None)


def weigh(automaton, tokens, end=True):
    state, total = torch.zeros(1, 1, dtype=torch.int64), 0.0
    for token in tokens:
        weight, target = automaton.step(state, torch.tensor([[[token]]]))
        state, total = target[..., 0], total + weight.item()
    return total + end * automaton.end(state).item()


def test_hotwords_earn_exactly_their_occurrences():
    rng = random.Random(0)
    for _ in range(40):
        phrases = {tuple(rng.choices((1, 2, 3), k=rng.randint(1, 5))): rng.uniform(-1, 3) for _ in range(6)}
        tokens = tuple(rng.choices((1, 2, 3, 4), (4, 4, 4, 1), k=25))
        expected = sum(w * len(p) for p, w in phrases.items() for i in range(25) if tokens[i : i + len(p)] == p)
        assert weigh(hotword_automaton(phrases, 5, CPU), tokens) == pytest.approx(expected, abs=1e-4)


def test_an_unfinished_hotword_is_paid_in_advance_and_then_taken_back():
    automaton = hotword_automaton({(1, 2, 3, 1): 1.0}, 5, CPU)
    assert weigh(automaton, (1, 2, 3), end=False) > 0
    assert weigh(automaton, (1, 2, 3)) == weigh(automaton, (1, 2, 3, 4), end=False) == 0


def test_a_hotword_file_as_people_save_it(tmp_path, tokenizer):
    path = tmp_path / "names.txt"
    path.write_bytes("\ufeff ab, \r\n\r\n你好 :2,5\r\nc : 3\r\n".encode())
    automaton = load_hotwords(path, tokenizer, 1.0, CPU)
    assert load_hotwords(iter(["AB"]), tokenizer, 1.0, CPU) is load_hotwords(["AB"], tokenizer, 1.0, CPU)
    assert [weigh(automaton, tokenizer.encode(text)) for text in ("AB", "怠你好怠", "C", "BA")] == [3, 5, 6, 0]


def test_hotwords_that_cannot_be_used_are_named(tmp_path, tokenizer):
    with pytest.raises(UserError, match="hotword 2: the model's vocabulary cannot spell 'A7'"):
        load_hotwords(["AB", "A7"], tokenizer, 1.0, CPU)
    with pytest.raises(UserError, match="no such file"):
        load_hotwords(str(tmp_path / "AB"), tokenizer, 1.0, CPU)


@pytest.mark.parametrize(
    ("pieces", "log10"),
    [
        ("AB", -0.1 - 0.01 + (-0.05 - 0.7)),
        ("AA", -0.1 + (-0.25 - 0.3 - 0.4) + (-0.3 - 0.9)),
        ("BAB", (-0.5 - 0.6) + (-0.2 - 0.4) - 0.2 + (-0.05 - 0.7)),
        ("C", (-0.5 - 1.5) - 0.9),  # a piece that the model never saw is as likely as its rarest
        ("", -0.5 - 0.9),
    ],
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n").replace("\t", "  ")])
def test_an_arpa_model_backs_off_as_worked_by_hand(tmp_path, tokenizer, pieces, log10, saved):
    (tmp_path / "lm.arpa").write_bytes(saved(ARPA).encode())
    automaton = load_ngram(tmp_path / "lm.arpa", tokenizer, 0.5, 0.25, CPU)
    expected = 0.5 * log10 * math.log(10) + 0.25 * len(pieces)
    assert weigh(automaton, map(PIECES.index, pieces)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARPA.replace("\tB\t", "\tHELLO\t"), "line 11: 'HELLO' is not one of the model's pieces"),
        (ARPA.replace("-0.4", "-0,4"), "line 10: not a 1-gram"),
        (ARPA.replace("<s> A B", "<s> A"), "line 22: not a 3-gram"),
        (ARPA[:-8], "cut short"),
        ("A B C\n", "not an ARPA language model"),
    ],
)
def test_a_bad_arpa_file_is_refused(tmp_path, tokenizer, text, message):
    (tmp_path / "lm.arpa").write_text(text)
    with pytest.raises(UserError, match=message):
        load_ngram(tmp_path / "lm.arpa", tokenizer, 1.0, 0.0, CPU)


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_a_trained_model_is_a_distribution_that_favours_its_text(tmp_path, tokenizer, order):
    rng = random.Random(0)
    texts = ["AB CA 你好怠", "", *(" ".join(rng.choices(["AB", "CA", "你好", "怠"], k=4)) for _ in range(30))]
    train_ngram(texts, tokenizer, order, tmp_path / "lm.arpa")
    automaton = load_ngram(tmp_path / "lm.arpa", tokenizer, 1.0, 0.0, CPU)
    history = tokenizer.encode("AB C")
    following = [weigh(automaton, [*history, token], end=False) for token in range(3, 10)] + [weigh(automaton, history)]
    assert sum(map(math.exp, following)) == pytest.approx(math.exp(weigh(automaton, history, end=False)), rel=1e-3)
    assert weigh(automaton, tokenizer.encode("AB 你好")) > weigh(automaton, tokenizer.encode("BA 好你")) + 2


@pytest.mark.parametrize(("texts", "message"), [(["", " ,"], "no text"), (["ABC"], "too little text for order 3")])
def test_training_needs_enough_text(tmp_path, tokenizer, texts, message):
    with pytest.raises(UserError, match=message):
        train_ngram(texts, tokenizer, 3, tmp_path / "lm.arpa")
    assert not list(tmp_path.iterdir())
