import pytest
import torch
from safetensors.torch import load_file

from asr_recipe.errors import UserError
from asr_recipe.export.icefall import export_icefall, import_icefall
from asr_recipe.export.icefall_names import icefall_name
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.regulariser import INFERENCE
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer
from asr_recipe.train.start import take_weights

PIECES = ["<blk>", "<sos/eos>", "<unk>", *"▁ABCDEFG"]
SIZES = {"layers": 2, "dim": 16, "heads": 3, "head_dim": 4, "feedforward_dim": 20}


def folder_of(pieces=PIECES):
    encoder = ZipformerConfig([1], [1], [10], [10], [8], [1], kernels=[3])
    sizes = {f"attention_{name}": size for name, size in SIZES.items()}
    config = ModelConfig(encoder, transducer=False, ctc=True, vocab_size=len(pieces), attention_decoder=True, **sizes)
    return ModelFolder(AsrModel(config), Tokenizer(pieces, TextConfig(), None), 16000)


@pytest.fixture(scope="module")
def values(reference):
    return load_file(reference / "training/heads.safetensors")


@pytest.fixture(scope="module")
def folder(values):
    folder = folder_of()
    decoder = folder.model.attention_decoder
    names = {name: icefall_name(folder.model, f"attention_decoder.{name}") for name in decoder.state_dict()}
    assert set(names.values()) == {key for key in values if key.startswith("attention_decoder")}
    decoder.load_state_dict({name: values[key] for name, key in names.items()})
    return folder


def test_logits_and_loss_match_icefall(folder, values):
    decoder = folder.model.attention_decoder
    inputs = [values[f"aed.{name}"] for name in ("memory", "memory_lens", "targets", "target_lens")]
    for logits, expected, count in zip(decoder(*inputs, INFERENCE), values["aed.logits"], inputs[3]):
        torch.testing.assert_close(logits[: count + 1], expected[: count + 1], atol=1e-5, rtol=1e-5)
    loss = -decoder.log_likelihood(*inputs, smoothing=0.1).sum()
    torch.testing.assert_close(loss, values["aed.loss"], atol=0, rtol=1e-5)


def test_icefall_round_trip_keeps_the_decoder_and_never_guesses_unusual_heads(folder, tmp_path):
    assert "--attention-decoder-num-heads 3" in export_icefall(folder, tmp_path)
    files = tmp_path / "pretrained.pt", tmp_path / "tokens.txt"
    back = import_icefall(*files, tmp_path / "config.json").model
    assert back.config == folder.model.config
    torch.testing.assert_close(back.state_dict(), folder.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(UserError, match="does not tell its attention_decoder_num_heads"):
        import_icefall(*files)


def test_fine_tuning_keeps_each_tokens_rows(folder):
    target = folder_of([*PIECES[:3], "Z", *PIECES[3:]])
    take_weights(target.model, target.tokenizer, folder)
    old, new = folder.model.attention_decoder, target.model.attention_decoder
    for name in "embedding.weight", "output.weight", "output.bias":
        assert torch.equal(new.get_parameter(name)[[0, 1, 2, *range(4, 12)]], old.get_parameter(name))
