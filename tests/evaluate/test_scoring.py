import functools
import json
import math
import random

import kaldialign
import pytest

from asr_recipe.evaluate import edits
from asr_recipe.evaluate.scoring import score
from asr_recipe.text.policy import TextConfig

POLICY = TextConfig()


@functools.cache
def distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))


def test_worked_example():
    result = score({"u": "The cat sat on the mat."}, {"u": "cat sat in the mat today"}, POLICY)
    assert (result.substitutions, result.deletions, result.insertions, result.words, result.wer) == (1, 1, 1, 6, 50)
    assert (result.characters, result.as_dict()["cer"]) == (17, 52.94)
    assert "mer" not in result.as_dict()


def test_errors_equal_the_recursive_edit_distance():
    generator = random.Random(0)
    for _ in range(300):
        said, heard = (tuple(generator.choices(["A", "AB", "B", "你"], k=generator.randrange(7))) for _ in range(2))
        [result] = score({"u": " ".join(said)}, {"u": " ".join(heard)}, POLICY).details
        assert result.errors == distance(said, heard)
        assert result.insertions - result.deletions == len(heard) - len(said)
        assert result.character_errors == distance("".join(said), "".join(heard))


def test_a_text_aligned_in_pieces_has_the_fewest_errors_and_needs_no_large_table(monkeypatch):
    generator, sizes, align = random.Random(0), [], kaldialign.align
    monkeypatch.setattr(edits, "_MAX_TABLE_CELLS", 200)
    monkeypatch.setattr(kaldialign, "align", lambda a, b, gap: sizes.append(len(a) * len(b)) or align(a, b, gap))
    for _ in range(50):
        said, heard = (generator.choices("ABCD", k=generator.randrange(1, 150)) for _ in range(2))
        pairs, fewest = edits.align_words(said, heard), kaldialign.edit_distance(said, heard)["total"]
        assert [[word for word in side if word] for side in zip(*pairs)] == [said, heard]
        assert sum(a != b for a, b in pairs) == edits.edit_distance(said, heard) == fewest
    assert max(sizes) <= 200


def test_chinese_scores_the_same_with_and_without_spaces():
    result = score({"u": "今天 天气 很 好"}, {"u": "今天天汽很好。"}, POLICY)
    assert result.words == 6
    assert result.wer == result.cer == pytest.approx(100 / 6)


def test_mixed_error_rate_counts_characters_and_english_words():
    result = score({"u": "我喜欢 machine learning"}, {"u": "我喜欢machine earning"}, POLICY)
    assert result.mixed_rates == {"mer": 20, "cjk_cer": 0, "other_wer": 50}
    assert "MER 20.00%" in result.summary()


def test_a_missing_hypothesis_is_deleted_and_an_unknown_one_named():
    result = score({"kept": "a b", "lost": "c d"}, {"kept": "a b", "stray": "e"}, POLICY)
    assert (result.wer, result.deletions, result.utterances) == (50, 2, 2)
    assert "deletions (1): lost" in result.summary() and "not scored (1): stray" in result.summary()


@pytest.mark.parametrize(("references", "wer"), [({}, 0), ({"u": ""}, 200)])
def test_no_reference_words_still_gives_valid_json(references, wer):
    assert json.loads(json.dumps(score(references, {"u": "a b"}, POLICY).as_dict(), allow_nan=False))["wer"] == wer


def test_the_interval_is_the_binomial_one_whatever_the_order():
    references = {str(i): "a" for i in range(400)}
    hypotheses = {str(i): "b" if i < 80 else "a" for i in range(400)}
    interval = score(references, hypotheses, POLICY).wer_interval
    half_width = 196 * math.sqrt(0.2 * 0.8 / 400)
    assert interval == pytest.approx((20 - half_width, 20 + half_width), abs=0.5)
    assert interval == score(dict(reversed(references.items())), hypotheses, POLICY).wer_interval


@pytest.mark.parametrize("model", ["xs", "xs_causal"])
def test_rates_equal_icefall_s(test_data, model):
    expected = json.loads((test_data / "models" / model / "expected.json").read_text())
    rows = [line.split("\t") for line in (test_data / "corpora/libri7h/dev.tsv").read_text().splitlines()[1:]]
    for method, wer in expected["wer"].items():
        hypotheses = {name: texts[method] for name, texts in expected["hypotheses"].items()}
        result = score({row[0]: row[3] for row in rows}, hypotheses, POLICY).as_dict()
        assert (result["wer"], result["words"]) == (wer, expected["words"])
