import json
import shutil
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asr_recipe.loss
from asr_recipe import Recognizer
from asr_recipe.cli import main
from asr_recipe.model.folder import ModelFolder
from asr_recipe.train.monitor import read_metrics


def test_every_stage_runs_and_a_second_run_skips_them(experiment, tones, capsys):
    exp, settings = (
        experiment(),
        ["--stop-stage", "7", "model.causal=true", "model.context_size=1", "decode.methods=null"],
    )
    assert exp.run(*settings) == 0
    assert "audio s/s" in capsys.readouterr().err
    results = json.loads((exp.folder / "results.json").read_text())
    assert list(results["test"]) == ["greedy", "beam", "ctc_greedy", "greedy_chunk32_left256"]
    assert (results["test"]["greedy"]["utterances"], results["dev"]["greedy"]["utterances"]) == (3, 1)
    assert (exp.folder / "onnx/encoder.int8.onnx").is_file()
    assert {"train/loss", "dev/wer"} <= set(
        EventAccumulator(str(exp.folder / "tensorboard")).Reload().Tags()["scalars"]
    )
    stored = dict(line.split("\t") for line in (exp.folder / "transcripts/test/greedy.txt").read_text().splitlines())
    assert Recognizer.load(exp.folder / "model").transcribe([tones / "test0.wav"])[0].text == stored["test0"]

    def times():
        files = [*exp.folder.rglob("*"), *(tones / "work").rglob("*")]
        return {
            file: file.stat().st_mtime_ns for file in files if file.is_file() and file.suffix != ".lock" != file.name
        }

    before = times()
    assert exp.run(*settings) == 0
    assert times() == before


def test_a_longer_plan_extends_a_run_and_renews_what_follows(experiment, capsys):
    exp = experiment()
    assert exp.run("train.max_steps=4", "--stop-stage", "6") == exp.run("train.max_steps=6") == 0
    assert "resumed from step 4" in capsys.readouterr().err
    assert exp.run("--stage", "6", "--stop-stage", "6") == 0
    assert "Already done" not in capsys.readouterr().err
    assert ModelFolder.load(exp.folder / "model").origin.endswith("6 of 6")


def test_scoring_again_replaces_only_its_own_files_and_keeps_the_chosen_average(experiment):
    exp, stage_6 = experiment(), ["--stage=6", "--stop-stage=6"]
    assert exp.run("average.fraction=0", "decode.methods=[beam]", "--stop-stage=6") == 0
    (exp.folder / "transcripts/test/mine.txt").write_text("mine")
    assert exp.run("--stage=5", "--stop-stage=5", "average.avg=99") == 1
    assert exp.run(*stage_6) == 0
    assert sorted(file.stem for file in (exp.folder / "transcripts/test").iterdir()) == ["greedy", "mine", "reference"]
    assert ModelFolder.load(exp.folder / "model").origin.startswith("step ")
    assert exp.run(*stage_6, "average.fraction=0.5") == 0
    assert not ModelFolder.load(exp.folder / "model").origin.startswith("step ")


def test_a_dev_set_held_out_of_what_was_trained_on_is_not_scored(experiment, capsys):
    exp = experiment()
    assert exp.run("train.max_steps=2") == exp.run("corpus.dev=null", "--stage=6", "--stop-stage=6") == 0
    assert "Scoring no dev set" in capsys.readouterr().err
    assert list(json.loads((exp.folder / "results.json").read_text())) == ["test"]
    assert exp.run("corpus.dev=null", "--stage=5", "--stop-stage=5", "average.search=true") == 1
    held_out = experiment("held_out")
    assert held_out.run("corpus.dev=null", "train.max_steps=2", "--stop-stage=6") == 0
    assert list(json.loads((held_out.folder / "results.json").read_text())) == ["test", "dev"]


def test_mostly_too_long_audio_stops_a_run_unless_the_user_set_the_limit(experiment, tones, tmp_path, capsys):
    soundfile.write(tmp_path / "long.wav", np.resize(soundfile.read(tones / "dev0.wav")[0], 31 * 16000), 16000)
    (tmp_path / "train.tsv").write_text(f"audio\ttext\nlong.wav\tLOW\n{tones / 'train0.wav'}\tMID HIGH\n")
    exp, settings = experiment(), [f"corpus.train={tmp_path}/train.tsv", "train.max_steps=1"]
    assert exp.run(*settings) == 1
    assert "most of the training audio is in utterances longer" in capsys.readouterr().err
    assert exp.run(*settings, "data.max_seconds=30") == 0
    assert "% of the audio of" in capsys.readouterr().err


def test_a_signal_during_the_last_validation_stops_the_run(experiment, monkeypatch):
    monkeypatch.setattr("asr_recipe.train.trainer.validate", lambda *_: signal.raise_signal(signal.SIGTERM))
    exp = experiment()
    assert exp.run("train.max_steps=1", "--stop-stage=5") == 75
    assert exp.checkpoint.progress.step == 1 and not (exp.folder / "model").exists()


def test_resuming_refuses_another_experiment_and_allows_another_test_set_or_moved_files(experiment, tones, capsys):
    exp = experiment()
    assert exp.run("train.stop_at=2") == 0
    assert exp.run("loss.prune_range=4") == 1
    assert "loss.prune_range: was 5, is now 4" in capsys.readouterr().err
    assert exp.run(f"corpus.train={tones / 'test.tsv'}") == 1
    assert "the training data" in capsys.readouterr().err
    (noise := exp.folder.parent / "noise").mkdir()
    shutil.copy(tones / "dev0.wav", noise)
    assert exp.run(f"corpus.noise={noise}") == 1
    assert "or noise" in capsys.readouterr().err
    assert exp.run("train.stop_at=3", f"corpus.test={tones / 'dev.tsv'}") == 0
    assert "Features already done" in capsys.readouterr().err
    moved = shutil.copytree(tones, exp.folder.parent / "moved", ignore=shutil.ignore_patterns("work"))
    assert exp.run("train.stop_at=4", f"corpus.train={moved / 'train.tsv'}") == 0
    assert exp.checkpoint.progress.step == 4


def test_averages_equal_the_mean_of_the_checkpoints(experiment, capsys):
    exp = experiment()
    assert (
        exp.run("train.checkpoint_every=1", "train.keep_checkpoints=100", "average.fraction=0.3", "--stop-stage", "5")
        == 0
    )
    progress = exp.checkpoint.progress
    per_epoch, last = progress.batches_per_epoch, progress.step

    def check(steps):
        weights = [load_file(exp.folder / f"checkpoints/step-{step}/model.safetensors") for step in steps]
        expected = {name: torch.stack([each[name] for each in weights]).mean(0) for name in weights[0]}
        torch.testing.assert_close(load_file(exp.folder / "model/model.safetensors"), expected, atol=1e-5, rtol=1e-5)

    check(range(-(-7 * last // 10) + 1, last + 1))
    stage_5 = "--stage", "5", "--stop-stage", "5"
    assert exp.run(*stage_5, "average.epoch=2", "average.avg=1") == 0
    check(range(per_epoch + 1, 2 * per_epoch + 1))
    assert exp.run(*stage_5, "average.fraction=0") == 0
    check([last])
    capsys.readouterr()
    assert exp.run(*stage_5, "average.search=true") == 0
    tried = dict(line[9:].split(": dev WER ") for line in capsys.readouterr().err.splitlines() if "dev WER" in line)
    assert len(tried) > 2
    assert tried[ModelFolder.load(exp.folder / "model").origin] == min(tried.values(), key=lambda wer: float(wer[:-1]))
    assert exp.run(*stage_5, "average.epoch=9", "average.avg=1") == 1


def test_t2_accumulation_does_not_change_the_schedule(experiment):
    whole, split = experiment("whole"), experiment("split")
    settings = "schedule.kind=eden", "schedule.reference_seconds=0.05", "train.log_every=1", "train.step_seconds=16"
    assert whole.run(*settings) == split.run(*settings, "train.batch_seconds=4") == 0
    assert (whole.checkpoint.progress.batches_per_step, split.checkpoint.progress.batches_per_step) == (1, 4)

    def rates(exp):
        progress = exp.checkpoint.progress
        per_step = progress.batches_per_step / progress.batches_per_epoch
        return [(row["step"] * per_step, row["train/lr"]) for row in read_metrics(exp.folder) if "train/lr" in row]

    # During the warm-up the rate is a straight line in the audio seen: the same line for both.
    (x0, y0), (x1, y1), (x, y) = *rates(whole)[:2], rates(split)[0]
    assert (x0, y0) != (x, y)
    assert y == pytest.approx(y0 + (x - x0) * (y1 - y0) / (x1 - x0), rel=0.005)


def test_the_k2_backend_trains_as_the_native_one_does(experiment, monkeypatch):
    """Our k2-style functions stand in for k2 here; local/test_k2.sh runs the adapter against the real one."""
    monkeypatch.setitem(sys.modules, "k2", asr_recipe.loss)
    monkeypatch.delitem(sys.modules, "asr_recipe.loss.k2_adapter", raising=False)
    native, k2 = experiment("native"), experiment("k2")
    settings = "train.max_steps=3", "train.log_every=1"
    assert native.run(*settings) == k2.run(*settings, "loss.backend=k2") == 0
    assert "asr_recipe.loss.k2_adapter" in sys.modules
    ours, theirs = ([row["train/loss"] for row in read_metrics(exp.folder)[:3]] for exp in (native, k2))
    assert theirs == pytest.approx(ours, rel=1e-3)


def test_a_ctc_only_model_with_features_made_on_the_fly(experiment):
    exp = experiment()
    assert exp.run("model.transducer=false", "features.stored=false", "--stop-stage", "7") == 0
    assert not any(name.startswith("joiner") for name in exp.weights())
    assert json.loads((exp.folder / "results.json").read_text())["test"]["greedy"]["utterances"] == 3


def test_a_sweep_ranks_its_experiments_on_dev(experiment, capsys):
    exp = experiment()
    assert exp.run("--multirun", "--stop-stage", "6", "seed=1,2", "schedule.lr=0.0001,0.03", "train.max_steps=2") == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (header[-2:], len(rows)) == (["dev", "test"], 4)
    wers = [json.loads((exp.folder / row[0] / "results.json").read_text())["dev"]["greedy"]["wer"] for row in rows]
    assert [float(row[1]) for row in rows] == wers == sorted(wers)


def test_choices_are_said_overridable_and_made_once(experiment, monkeypatch, capsys):
    exp, settings = experiment(), ["fit_to_data=true", "model=micro", "train.step_seconds=7"]
    assert exp.run(*settings, "train.stop_at=1") == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "chose" in line]
    assert "schedule.lr=" in line
    assert "step_seconds" not in line and "epochs" not in line  # set by the command, and by the recipe's file
    monkeypatch.setattr("asr_recipe.choices.for_learning_rate", lambda *_: {"schedule.lr": 0.001})
    assert exp.run(*settings, "train.stop_at=2") == 0  # another rate would be refused
    assert exp.checkpoint.progress.step == 2


class TestFinetuning:
    @pytest.fixture
    def source(self, experiment):
        exp = experiment("source")
        assert exp.run("train.max_steps=2", "vocab=char", "model.joiner_dim=12", "--stop-stage", "5") == 0
        return exp.folder / "model"

    def test_t10_shared_tokens_keep_their_rows(self, experiment, source, tmp_path, capsys):
        old = ModelFolder.load(source)
        added = [f"NEW{i}" for i in range(20)]
        pieces = old.tokenizer.pieces[:3] + added + old.tokenizer.pieces[:2:-1]
        (tmp_path / "tokens.txt").write_text("".join(f"{piece} {i}\n" for i, piece in enumerate(pieces)))
        exp, frozen = experiment(), "finetune.freeze=[encoder.front_end,predictor,joiner]"
        assert (
            exp.run(f"finetune.model={source}", f"vocab.model={tmp_path / 'tokens.txt'}", frozen, "--stop-stage", "5")
            == 0
        )
        assert f"20 start afresh: {' '.join(added)}" in capsys.readouterr().err
        new = ModelFolder.load(exp.folder / "model")
        assert new.model.config == replace(old.model.config, vocab_size=len(pieces))
        rows = [pieces.index(piece) for piece in old.tokenizer.pieces]
        assert torch.equal(new.model.predictor.embedding.weight[rows], old.model.predictor.embedding.weight)
        assert torch.equal(new.model.joiner.output.bias[rows], old.model.joiner.output.bias)
        assert torch.equal(new.model.encoder.front_end.out.weight, old.model.encoder.front_end.out.weight)
        assert not torch.equal(new.model.encoder.downsample.bias, old.model.encoder.downsample.bias)

    def test_it_resumes_after_its_source_has_moved(self, experiment, source):
        exp = experiment()
        assert exp.run(f"finetune.model={source}", "train.stop_at=1") == 0
        assert exp.run(f"finetune.model={source.rename(source.with_name('moved'))}", "train.stop_at=2") == 0
        assert exp.checkpoint.progress.step == 2

    def test_new_characters_extend_the_vocabulary_and_old_data_mixes_in(self, experiment, source, tones, tmp_path):
        (tmp_path / "new.tsv").write_text(f"audio\ttext\n{tones / 'train0.wav'}\tMÜD\n{tones / 'train1.wav'}\tLÖW\n")
        exp, sources = experiment(), f"corpus.train=[{tmp_path / 'new.tsv'},{tones / 'train.tsv'}]"
        assert exp.run(f"finetune.model={source}", sources, "data.weights=[0.8,0.2]") == 0
        old, new = ModelFolder.load(source).tokenizer, ModelFolder.load(exp.checkpoint.folder).tokenizer
        assert new.pieces == [*old.pieces, "Ö", "Ü"]
        assert (new.decode(new.encode("müd löw")), new.encode("HIGH")) == ("MÜD LÖW", old.encode("HIGH"))

    def test_the_source_is_never_replaced_and_is_part_of_the_experiment(self, experiment, source, capsys):
        assert experiment("source").run(f"finetune.model={source}") == 1
        assert "would replace it" in capsys.readouterr().err
        exp = experiment()
        assert exp.run(f"finetune.model={source}", "train.stop_at=1") == 0
        assert experiment("source").run("train.max_steps=3", "vocab=char", "model.joiner_dim=12", "--stop-stage=5") == 0
        assert exp.run(f"finetune.model={source}") == 1
        assert "the weights of finetune.model" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("setting", "message"),
        [("model.encoder.dims=[24]", "another architecture"), ("finetune.freeze=[decoder]", "no part called decoder")],
    )
    def test_mistakes(self, experiment, source, setting, message, capsys):
        assert experiment().run(f"finetune.model={source}", setting) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "test_sets"),
    [
        ("recipe=librispeech corpus.root={0}/LibriSpeech corpus.noise=null", {"test-clean", "test-other", "dev-other"}),
        ("recipe=aishell corpus.root={0}/data_aishell corpus.noise={0}/noise", {"test", "dev"}),
        ("recipe=custom corpus.train={0}/an4/train corpus.test={0}/an4/test features.stored=false", {"test", "dev"}),
    ],
)
def test_real_corpora(test_data, tmp_path, settings, test_sets, request):
    small = [
        "model=micro",
        "train.max_steps=2",
        "train.step_seconds=30",
        "decode.methods=[greedy]",
        "--stop-stage",
        "6",
    ]
    settings = [setting.format(test_data / "corpora") for setting in settings.split()]
    assert (
        main(["run", "--config-dir", str(request.path.parent / "conf"), *settings, *small, f"work_dir={tmp_path}"]) == 0
    )
    results = json.loads((tmp_path / "exp/results.json").read_text())
    assert set(results) == test_sets
    assert ("Partial corpus" in (tmp_path / "exp/report.html").read_text()) == ("recipe=custom" not in settings)
    if "recipe=custom" in settings:
        assert (results["test"]["greedy"]["utterances"], results["test"]["greedy"]["words"]) == (130, 773)
    shutil.rmtree(tmp_path / "data")


def test_delay_is_measured_against_another_models_alignment(test_data, tmp_path):
    for name, out in ("xs", tmp_path / "aligner"), ("xs_causal", tmp_path / "exp/model"):
        files = test_data / "models" / name
        assert main(["import-icefall", f"{files}/pretrained.pt", f"--tokenizer={files}/bpe.model", f"--out={out}"]) == 0
    table, folder = tmp_path / "few.tsv", test_data / "corpora/libri7h"
    table.write_text("\n".join((folder / "dev.tsv").read_text().splitlines()[:5]))
    corpus = f"corpus.root={folder}", f"corpus.train={table}", f"corpus.dev={table}", f"work_dir={tmp_path}"
    settings = "recipe=custom", "decode.methods=[greedy]", f"decode.align_model={tmp_path / 'aligner'}"
    assert main(["run", "--stage=6", "--stop-stage=6", *corpus, *settings]) == 0
    result = json.loads((tmp_path / "exp/results.json").read_text())["dev"]["greedy"]
    assert result["delay"]["words"] == result["words"] - result["substitutions"] - result["deletions"] > 10
    assert 0 < result["delay"]["median_ms"] < 600  # the streaming model waits for what the other can look ahead to
    assert result["look_ahead_ms"] == 450


def test_validation_leaves_out_long_utterances_and_stage_6_scores_them(experiment, tones, tmp_path, capsys):
    soundfile.write(tmp_path / "long.wav", np.resize(soundfile.read(tones / "dev0.wav")[0], 61 * 16000), 16000)
    (tmp_path / "dev.tsv").write_text("audio\ttext\nlong.wav\tLOW\n")
    exp, settings = experiment(), [f"corpus.dev={tmp_path}/dev.tsv", "train.max_steps=4", "--stop-stage", "6"]
    assert exp.run(*settings) == 0
    log = capsys.readouterr().err
    assert "leaves out 1 dev utterance(s) of over 60 s" in log and "dev at step" not in log
    assert json.loads((exp.folder / "results.json").read_text())["dev"]["greedy"]["utterances"] == 1
    assert exp.run(*settings, "average.search=true") == 1
    assert "average.search needs dev utterances" in capsys.readouterr().err


def test_an_idle_gpu_and_another_devices_choices_are_named(experiment, tmp_path, monkeypatch, capsys):
    exp, settings = experiment(), ["fit_to_data=true", "model=micro", "train.max_steps=1"]
    monkeypatch.setattr("asr_recipe.train.world.NVIDIA_DRIVER", tmp_path)
    assert exp.run(*settings) == exp.run(*settings) == 0
    log = capsys.readouterr().err
    assert "cannot use this machine's" not in log and "keeps the choices" not in log  # the tests hide it on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (exp.folder / "choices.json").write_text('{"train.step_seconds": "4000"}')
    exp.run(*settings)
    log = capsys.readouterr().err
    assert "cannot use this machine's NVIDIA GPU" in log and "such as train.step_seconds=4000" in log
