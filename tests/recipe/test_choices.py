import pytest

from asr_recipe.choices import Choices

ENGLISH, MANDARIN = ["ONE TWO TWO"], ["今天天气很好", "OK 你好"]


def chosen(tmp_path, hours, texts, **overrides):
    given = {"recipe": "custom", "corpus.train": "train.tsv", "work_dir": str(tmp_path), "train.device": "cpu"}
    choices = Choices(given | {key.replace("__", "."): value for key, value in overrides.items()}, None)
    choices.fit_to_data(hours, lambda: texts)
    return choices.config


@pytest.mark.parametrize(
    ("hours", "texts", "overrides", "kind"),
    [
        (0.5, ENGLISH, {}, "char"),
        (5, ENGLISH, {}, "bpe"),
        (0.5, MANDARIN, {}, "char_bpe"),
        (0.5, ENGLISH, {"vocab__size": "100"}, "bpe"),
        (0.5, ENGLISH, {"vocab": "bpe500"}, "bpe"),
    ],
)
def test_the_vocabulary_follows_the_corpus_unless_the_user_has_a_say(tmp_path, hours, texts, overrides, kind):
    assert chosen(tmp_path, hours, texts, **overrides).vocab.kind == kind


def test_the_learning_rate_follows_the_users_own_step(tmp_path):
    small, large = (chosen(tmp_path, 20, ENGLISH, train__step_seconds=size).schedule.lr for size in ("80", "320"))
    assert large == pytest.approx(2 * small, abs=0.002)


def test_a_duration_model_keeps_the_only_lattice_that_it_can_use(tmp_path):
    assert chosen(tmp_path, 1, ENGLISH).loss.rnnt_type == "modified"
    assert chosen(tmp_path, 1, ENGLISH, model__durations="[0,1,2]").loss.rnnt_type == "regular"
