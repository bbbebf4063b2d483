import argparse
import io
import json
import logging
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from asr_recipe.cli import main
from asr_recipe.errors import UserError
from asr_recipe.export.icefall import export_icefall, import_icefall
from asr_recipe.export.icefall_names import icefall_weights
from asr_recipe.model.folder import ModelFolder
from tests.export.models import MARKS, random_folder, small_config

STANDARD = {"front_end_channels": [8, 32, 128]}


@pytest.fixture
def messages(monkeypatch, caplog):
    """What has been logged, even after a command has set logging up for itself."""
    monkeypatch.setattr("asr_recipe.cli._start_logging", lambda timed: None)
    monkeypatch.setattr(logging.getLogger("asr_recipe"), "propagate", True)
    caplog.set_level(logging.INFO, "asr_recipe")
    return caplog


@pytest.fixture
def small(tmp_path):
    """The weights of a small model under icefall's names, and a function that imports a checkpoint's contents."""
    folder = random_folder(small_config(encoder=STANDARD, ctc=True))
    tokens = folder.tokenizer.save(tmp_path)

    def load(contents, config=None):
        path = tmp_path / "checkpoint.pt"
        path.write_bytes(contents if isinstance(contents, bytes) else saved(contents))
        if config is not None:
            (tmp_path / "options.json").write_text(json.dumps(config))
        return import_icefall(path, tokens, None if config is None else tmp_path / "options.json")

    return icefall_weights(folder.model), load


def saved(contents):
    torch.save(contents, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["noncausal", "causal"])
def test_reference_checkpoints_give_icefalls_outputs_and_come_back_unchanged(reference, tmp_path, messages, name):
    source = reference / "zipformer" / name
    checkpoint = next(source.glob("*.pt"))
    folder = import_icefall(checkpoint, source / "tokens.txt", source / "config.json" if name == "causal" else None)
    assert ("lone training checkpoint" in messages.text) == (name == "noncausal")
    assert "80-bin Kaldi filterbanks of 16000 Hz" in messages.text and "bypass_scale is left out" in messages.text

    features = load_file(source.parent / "inputs.safetensors")["utt4.features"]
    frames, _ = folder.model.encode(features[None], torch.tensor([len(features)]))
    expected = load_file(source / "outputs.safetensors")
    torch.testing.assert_close(frames[0], expected["utt4.full.encoder_out"], atol=1e-4, rtol=0)
    torch.testing.assert_close(folder.model.ctc_log_probs(frames)[0], expected["utt4.ctc_log_probs"], atol=3e-4, rtol=0)

    export_icefall(folder, tmp_path / "back")
    options = json.loads((tmp_path / "back/config.json").read_text())
    assert options.items() <= json.loads((source / "config.json").read_text()).items()
    original = torch.load(checkpoint, weights_only=False)["model"]
    for key in original:
        if key.split(".")[-2].isdigit() and key.endswith(".bypass_scale"):  # unused, and randomised in these files
            original[key].fill_(0.5)
    torch.testing.assert_close(torch.load(tmp_path / "back/pretrained.pt")["model"], original, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["xs", "xs_causal"])
def test_the_commands_return_a_trained_checkpoint_exactly(test_data, tmp_path, messages, capsys, name):
    source, model, back = test_data / "models" / name, str(tmp_path / "model"), tmp_path / "back"
    files = [str(source / "pretrained.pt"), "--tokenizer", str(source / "bpe.model")]
    assert main(["import-icefall", *files, "--config", str(source / "config.json"), "--out", model]) == 0
    assert main(["export-icefall", model, str(back)]) == 0
    original = {key: value.float() for key, value in torch.load(source / "pretrained.pt")["model"].items()}
    torch.testing.assert_close(torch.load(back / "pretrained.pt")["model"], original, atol=0, rtol=0)
    assert (back / "bpe.model").read_bytes() == (source / "bpe.model").read_bytes()
    words = shlex.split(capsys.readouterr().out)
    flags = dict(zip(words[::2], words[1::2]))
    assert flags["--encoder-dim"] == "128,160,192,192,192,160" and flags["--num-heads"] == "4,4,4,4,4,4"
    assert (flags["--causal"], flags["--use-ctc"]) == (str(int(name == "xs_causal")), "1")


@pytest.mark.parametrize("heads", [{"transducer": False, "ctc": True}, {"context_size": 1}, {"context_size": 3}])
def test_other_heads_and_a_character_vocabulary(tmp_path, heads):
    folder = random_folder(small_config(encoder=STANDARD, **heads), [*MARKS, *"你好世界ab"])
    export_icefall(folder, tmp_path / "out")
    with (tmp_path / "out/tokens.txt").open("a") as file:
        file.write("#0 9\n#1 10\n")
    again = import_icefall(tmp_path / "out/pretrained.pt", tmp_path / "out/tokens.txt")
    torch.testing.assert_close(again.model.state_dict(), folder.model.state_dict(), atol=0, rtol=0)
    assert again.tokenizer.policy.case == "lower" and again.tokenizer.encode("世界A") == [5, 6, 7]


def test_an_experiment_folder_gives_the_mean_of_the_snapshots_in_its_last_epochs(small, tmp_path, messages):
    weights, _ = small
    snapshots = [{key: value + torch.randn(value.shape) for key, value in weights.items()} for _ in range(7)]

    def mean(some):
        return {key: torch.stack([snapshot[key] for snapshot in some]).mean(0) for key in weights}

    for epoch, batches in (1, 450), (2, 980), (3, 1401), (4, 1599):
        counters = {"batch_idx_train": batches, "average_period": 200, "optimizer": {}}
        contents = {"model": weights, "model_avg": mean(snapshots[: batches // 200])}
        torch.save(contents | counters, tmp_path / f"epoch-{epoch}.pt")
    command = ["import-icefall", str(tmp_path), "--tokenizer", str(tmp_path / "tokens.txt"), "--out", f"{tmp_path}/m"]
    assert main([*command, "--epoch", "3", "--avg", "2"]) == 0
    imported = icefall_weights(ModelFolder.load(tmp_path / "m").model)
    used = imported.keys() - {"encoder.encoders.0.encoder.layers.0.bypass_scale"}
    torch.testing.assert_close(*({key: each[key] for key in used} for each in (imported, mean(snapshots[2:]))))
    assert "lone" not in messages.text

    refusals = {(3, 3): "below --epoch", (5, 1): "epoch-5.pt: missing", (4, 1): "no snapshot", (3, None): "both --ep"}
    for (epoch, avg), reason in refusals.items():
        with pytest.raises(UserError, match=reason):
            import_icefall(tmp_path, tmp_path / "tokens.txt", epoch=epoch, avg=avg)


def test_prefixes_and_harmless_options_load_and_another_head_is_named(small, messages):
    weights, load = small
    extended = weights | {"speaker_head.weight": torch.ones(50, 30)}
    options = {"exp_dir": Path("exp"), "args": argparse.Namespace(a=1), "loss": np.float32(1), "v": torch.__version__}
    folder = load({"model": {f"module.{key}": value for key, value in extended.items()}, **options})
    torch.testing.assert_close(icefall_weights(folder.model), weights, atol=0, rtol=0)
    assert "speaker_head (1,500 weights) is left out" in messages.text
    assert "Assuming num_heads 2" in messages.text and "does not tell encoder_unmasked_dim" in messages.text


def test_unusual_heads_must_be_told(reference):
    source = reference / "zipformer/causal"
    with pytest.raises(UserError, match=r"does not tell its num_heads.*--config"):
        import_icefall(source / "pretrained.pt", source / "tokens.txt")


@pytest.mark.parametrize(
    "config", [{"num_heads": "4"}, {"--num-heads": ["4"], "causal": "False"}, {"pos_head_dim": 2.0}]
)
def test_a_config_tells_the_heads(small, config):
    weights, load = small
    assert load({"model": weights}, config).model.config.encoder.heads == [4]


@pytest.mark.parametrize(
    ("stored", "config", "reason"),
    [
        ({}, {"encoder_dim": [32]}, r"encoder_dim is \[32\], but .* has \[24\]"),
        ({}, {"causal": True}, "causal is True"),
        ({}, {"num_heads": 3}, "do not fit"),
        ({}, {"num_heads": 0}, "do not fit"),
        ({}, {"num_heads": 4, "query_head_dim": 32}, "do not fit"),
        ({}, {"num_heads": "2,2"}, "num_heads is '2,2'"),
        ({}, {"num_heads": "two"}, "num_heads is 'two'"),
        ({}, [2], "one JSON object"),
        ({"num_heads": "2"}, {"num_heads": 4}, "num_heads is 4, but"),
        ({"feature_dim": 81}, {}, "80 filterbank bins"),
    ],
)
def test_options_that_contradict_the_checkpoint_are_refused(small, stored, config, reason):
    weights, load = small
    with pytest.raises(UserError, match=reason):
        load({"model": weights, **stored}, config)


def test_another_models_tokenizer_is_refused(reference):
    with pytest.raises(UserError, match=r"has 37 tokens, but .* has 40"):
        import_icefall(reference / "zipformer/noncausal/epoch-3.pt", reference / "zipformer/causal/tokens.txt")


def test_a_checkpoint_that_would_run_code_is_refused(small, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    weights, load = small
    with pytest.raises(UserError, match=r"would run code \(_?io.open\)"):
        load({"model": weights, "sampler": MakesAFile()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damaged_and_foreign_files_are_refused(small):
    weights, load = small
    whole, script, archive = saved({"model": weights}), io.BytesIO(), io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), script)
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("notes/a.txt", "hello")
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    layer = "encoder.encoders.0.encoder.layers.0"
    for contents, reason in [
        (b"", "not a PyTorch checkpoint"),
        (whole[:-1000], "cut short"),
        (bytes(flipped), "checksum"),
        (archive.getvalue(), "not a PyTorch checkpoint"),
        (script.getvalue(), "TorchScript"),
        ([1, 2], "not an icefall checkpoint"),
        ({"state_dict": weights}, "no weights under 'model'"),
        ({"model": {"fc.weight": torch.ones(2, 2)}}, "not a Zipformer"),
        ({"model": {"encoder.encoders.0.layers.0.norm_final.eps": torch.ones(())}}, "earlier icefall model"),
        ({"model": weights | {"simple_am_proj.bias": torch.full((30,), torch.nan)}}, "not finite"),
        ({"model": weights | {f"{layer}.norm.bias": torch.ones(5)}}, r"norm.bias has the shape \[5\]"),
        ({"model": weights | {f"{layer}.adapter.weight": torch.ones(5)}}, "also has .*adapter"),
        ({"model": weights | {"encoder_embed.out.weight": torch.ones(24, 128 * 31)}}, "80 filterbank bins"),
    ]:
        with pytest.raises(UserError, match=f"checkpoint.pt: .*{reason}"):
            load(contents)


def test_a_checkpoint_that_lacks_any_one_weight_is_refused(small):
    weights, load = small
    for lost in list(weights)[::5]:
        if not lost.endswith("layers.0.bypass_scale"):
            with pytest.raises(UserError, match=r"checkpoint\.pt"):
                load({"model": {key: value for key, value in weights.items() if key != lost}})


def test_writing_back_refuses_what_icefall_cannot_represent_and_overwrites_nothing(tmp_path):
    with pytest.raises(UserError, match=r"does not normalise features.*this model has \[2, 4, 8\]"):
        export_icefall(random_folder(small_config(normalise_features=True)), tmp_path / "out")
    (tmp_path / "pretrained.pt").write_text("the user's")
    with pytest.raises(UserError, match="choose a new folder"):
        export_icefall(random_folder(small_config(encoder=STANDARD)), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the user's"]
