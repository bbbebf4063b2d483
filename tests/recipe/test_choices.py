import pytest

from asr_recipe.choices import Choices

ENGLISH, MANDARIN = ["ONE TWO TWO"], ["今天天气很好", "OK 你好"]


def chosen(tmp_path, hours, texts, **overrides):
    given = {"recipe": "custom", "corpus.train": "train.tsv", "work_dir": str(tmp_path), "train.device": "cpu"}
    choices = Choices(given | {key.replace("__", "."): value for key, value in overrides.items()}, None)
    choices.fit_to_data(hours, 3 * hours, lambda: texts)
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


@pytest.mark.parametrize("base", ["base", "/recipe/base", "base.yaml", "base@_global_"])
def test_the_users_own_recipe_files_win_over_the_choices(tmp_path, base):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/often.yaml").write_text("log_every: 7")
    (tmp_path / "recipe").mkdir()
    head = "# @package _global_\ndefaults:"
    (tmp_path / "recipe/base.yaml").write_text(f"{head} [custom, override /model: xs]\ntrain: {{epochs: 2}}")
    (tmp_path / "recipe/mine.yaml").write_text(f"{head} [{base}, /train: often, _self_]\nschedule: {{lr: 0.005}}")
    choices = Choices(
        {"recipe": "mine", "corpus.train": "a", "work_dir": str(tmp_path), "train.device": "cpu"}, tmp_path
    )
    choices.fit_to_data(1, 3, lambda: ENGLISH)
    config = choices.config
    assert (config.train.epochs, config.schedule.lr, config.model.joiner_dim) == (2, 0.005, 256)
    assert (config.train.step_seconds, config.train.log_every) == (32, 7)


def test_masking_is_light_only_if_the_users_run_and_the_chosen_one_are_short(tmp_path):
    assert chosen(tmp_path, 7, ENGLISH).augment.time_warp == 0
    assert chosen(tmp_path, 7, ENGLISH, train__epochs="200").augment.time_warp > 0
    assert chosen(tmp_path, 200, ENGLISH, train__max_steps="100").augment.time_warp > 0


def test_a_trials_length_is_dropped_for_the_chosen_one(tmp_path, monkeypatch):
    given = {"recipe": "custom", "corpus.train": "train.tsv", "work_dir": str(tmp_path), "train.device": "cpu"}
    trial = Choices(given | {"train.epochs": "1"}, None)
    trial.fit_to_data(20, 60, lambda: ENGLISH)
    trial.store()
    monkeypatch.setattr("asr_recipe.choices.latest_checkpoint", lambda _: "one")
    assert (trial.config.train.epochs, Choices(given, None).config.train.epochs) == (1, 3)
