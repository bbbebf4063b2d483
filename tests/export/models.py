"""Small untrained models in the shapes of the presets."""

from pathlib import Path

import torch
from omegaconf import OmegaConf

from asr_recipe.features import Fbank
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.model.folder import ModelFolder
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer

MARKS = ["<blk>", "<sos/eos>", "<unk>"]
LETTERS = [*MARKS, "▁", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
ONE_LAYER = {"factors": [2], "dims": [24], "feedforward_dims": [32], "kernels": [5], "front_end_channels": [2, 4, 8]}


def preset(name):
    settings = OmegaConf.to_container(OmegaConf.load(Path(__file__).parents[2] / f"conf/model/{name}.yaml"))
    return ModelConfig(**settings | {"encoder": ZipformerConfig(**settings.get("encoder", {}))})


def small_config(**changes):
    encoder = ZipformerConfig(layers=[1], unmasked_dims=[24], heads=[2], **ONE_LAYER | changes.pop("encoder", {}))
    return ModelConfig(encoder, **{"predictor_dim": 16, "joiner_dim": 16} | changes)


def random_folder(config, pieces=LETTERS, sample_rate=16000):
    """Every weight is moved off its initial value, so that no branch is too weak to matter."""
    torch.manual_seed(0)
    config.vocab_size = len(pieces)
    model = AsrModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.04 * torch.randn_like(parameter)
    if config.normalise_features:
        model.set_feature_statistics(torch.linspace(-4, -9, 80), torch.linspace(2, 4, 80))
    return ModelFolder(model, Tokenizer(pieces, TextConfig(), None), sample_rate)


def make_responsive(folder, samples):
    """Standardise the heads' outputs on this audio. Otherwise a random model says one token whatever it hears."""
    model, config = folder.model, folder.model.config
    [frames], _ = model.encode(*Fbank(folder.sample_rate)(torch.tensor(samples)[None], torch.tensor([len(samples)])))
    for head in ([model.ctc_head] if config.ctc else []) + ([model.joiner.encoder_proj] if config.transducer else []):
        head.weight /= head(frames).std(0)[:, None]
        head.bias -= head(frames).mean(0)
    if config.transducer:
        model.joiner.output.bias[2] = -10  # sherpa-onnx takes <unk> for blank, and we do not
