"""Model folders from icefall's checkpoints, and back."""

import logging
from pathlib import Path

import torch

from asr_recipe.errors import require
from asr_recipe.export.icefall_checkpoint import Weights, average_epochs, read_checkpoint
from asr_recipe.export.icefall_names import from_icefall_layout, icefall_name, icefall_weights
from asr_recipe.export.icefall_options import icefall_options, infer_config
from asr_recipe.features import NUM_BINS, check_sample_rate
from asr_recipe.files import write_json, written_whole
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.folder import ModelFolder
from asr_recipe.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

ICEFALL_FRONT_END = [8, 32, 128]
ICEFALL_SAMPLE_RATE = 16000


def import_icefall(
    checkpoint: Path,
    tokenizer: Path,
    config: Path | None = None,
    epoch: int | None = None,
    avg: int | None = None,
    sample_rate: int = ICEFALL_SAMPLE_RATE,
) -> ModelFolder:
    """From one checkpoint file, or from an experiment folder with `epoch` and `avg`.

    `config` is a JSON file with icefall's option names, for what the checkpoint cannot tell.
    """
    check_sample_rate(sample_rate)
    if epoch is not None and avg is not None and checkpoint.is_dir():
        source = average_epochs(checkpoint, epoch, avg)
    else:
        require(
            epoch is None and avg is None and not checkpoint.is_dir(),
            f"{checkpoint}: give either an experiment folder with both --epoch and --avg, or one file with neither",
        )
        source = read_checkpoint(checkpoint)
    model = AsrModel(infer_config(checkpoint, source, config))
    _load_weights(checkpoint, source.weights, model)

    vocabulary = Tokenizer.load(tokenizer)
    require(
        vocabulary.size == model.config.vocab_size,
        f"{tokenizer}: has {vocabulary.size} tokens, but {checkpoint} has {model.config.vocab_size}; "
        "give the tokenizer that it was trained with",
    )
    log.info(
        f"Assuming icefall's usual front end: {NUM_BINS}-bin Kaldi filterbanks of {sample_rate} Hz audio in [-1, 1], "
        f"20 to {sample_rate // 2 - 400} Hz, no normalisation. A model trained on other features will give nonsense"
    )
    log.info(f"Text policy, from the tokenizer's pieces: {vocabulary.policy.describe()}")
    return ModelFolder(model.eval(), vocabulary, sample_rate, source.origin)


def export_icefall(folder: ModelFolder, out: Path) -> str:
    """Write `pretrained.pt`, the tokenizer and `config.json` to a new folder, and return the flags for icefall."""
    config = folder.model.config
    obstacles = []
    if config.normalise_features:
        obstacles.append("it does not normalise features (train with model.normalise_features=false)")
    if (channels := config.encoder.front_end_channels) != ICEFALL_FRONT_END:
        obstacles.append(f"its front end is fixed at {ICEFALL_FRONT_END} channels, and this model has {channels}")
    if config.durations:
        obstacles.append("its transducer does not predict durations (train without model.durations)")
    require(not obstacles, f"icefall cannot represent this model: {'; '.join(obstacles)}")
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out}: exists; choose a new folder")
    options = icefall_options(config)
    with written_whole(out.resolve()) as scratch:
        scratch.mkdir()
        weights = {name: value.contiguous() for name, value in icefall_weights(folder.model).items()}
        torch.save({"model": weights}, scratch / "pretrained.pt")
        folder.tokenizer.save(scratch)
        folder.tokenizer.write_tokens(scratch / "tokens.txt")
        write_json(scratch / "config.json", options)
    if folder.sample_rate != ICEFALL_SAMPLE_RATE:
        log.warning(f"This model needs filterbanks of {folder.sample_rate} Hz audio, which is not icefall's default")
    values = {name: value if isinstance(value, list) else [int(value)] for name, value in options.items()}
    return " ".join(f"--{name.replace('_', '-')} {','.join(map(str, value))}" for name, value in values.items())


def _load_weights(path: Path, weights: Weights, model: AsrModel) -> None:
    expected = icefall_weights(model)
    needed = {name: icefall_name(model, name) for name in model.state_dict()}
    for key in needed.values():
        require(key in weights, f"{path}: not a whole Zipformer model: {key} is missing")
        shape, wanted = list(weights[key].shape), list(expected[key].shape)
        require(shape == wanted, f"{path}: not a standard Zipformer: {key} has the shape {shape}, not {wanted}")
    # An unknown part inside the encoder or the heads would change their outputs; a separate one does not.
    parts = {key.split(".")[0] for key in expected}
    extra = sorted(weights.keys() - expected.keys())
    inside = [key for key in extra if key.split(".")[0] in parts]
    require(not inside, f"{path}: not a standard Zipformer: it also has {', '.join(inside[:3])}")
    for part in sorted({key.split(".")[0] for key in extra}):
        size = sum(weights[key].numel() for key in extra if key.split(".")[0] == part)
        log.warning(f"{path}: {part} ({size:,} weights) is left out, since asr-recipe has no such part")
    if not all(weights[key].equal(expected[key]) for key in weights.keys() & expected.keys() - {*needed.values()}):
        log.info(f"{path}: each layer's own bypass_scale is left out: icefall never reads it")
    model.load_state_dict({name: from_icefall_layout(name, weights[key]) for name, key in needed.items()})
