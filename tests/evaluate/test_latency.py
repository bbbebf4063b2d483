from asr_recipe.evaluate.latency import measure_latency
from asr_recipe.text.policy import TextConfig


def test_only_correct_words_count():
    references = {
        "a": [("one", 0, 1), ("two", 1, 2), ("three", 2, 3), ("four.", 3, 4)],
        "b": [("five", 0, 1), ("six", 1, 2)],
        "not decoded": [("seven", 0, 1)],
    }
    emissions = {"a": [("OH", 0), ("ONE", 1.1), ("TWO", 1.9), ("FOUR", 4.4)], "b": [("FIVE", 1.2), ("SICKS", 9)]}
    latency = measure_latency(references, emissions, TextConfig())
    assert latency.as_dict() == {"words": 4, "mean_ms": 150, "median_ms": 150, "p90_ms": 340, "last_word_ms": 400}


def test_a_chinese_word_s_end_belongs_to_its_last_character():
    references = {"a": [("你好", 0, 1), ("吗", 1, 2)]}
    latency = measure_latency(references, {"a": [("你", 0.5), ("好", 1.25)]}, TextConfig())
    assert (latency.words, latency.mean, latency.last_word) == (1, 0.25, None)


def test_no_correct_word_gives_no_figure():
    assert measure_latency({"a": [("one", 0, 1)], "b": []}, {"a": [], "b": []}, TextConfig()) is None
