"""Model folders from icefall's checkpoints, and back."""

import logging
from pathlib import Path

from asr_recipe.errors import require
from asr_recipe.export.icefall_checkpoint import Weights, average_epochs, read_checkpoint
from asr_recipe.export.icefall_names import from_icefall_layout, icefall_name, icefall_weights
from asr_recipe.export.icefall_options import infer_config
from asr_recipe.features import NUM_BINS, check_sample_rate
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.folder import ModelFolder
from asr_recipe.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def import_icefall(
    checkpoint: Path,
    tokenizer: Path,
    config: Path | None = None,
    epoch: int | None = None,
    avg: int | None = None,
    sample_rate: int = 16000,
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
    model.load_state_dict({name: from_icefall_layout(name, weights[key]) for name, key in needed.items()})
