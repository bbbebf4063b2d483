"""The model that a run starts from: random weights, or a trained model's."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from asr_recipe.data.feeding.training_set import TrainingSet
from asr_recipe.errors import require
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.folder import ModelFolder
from asr_recipe.text.tokenizer import Tokenizer
from asr_recipe.train.config import TrainingSettings

log = logging.getLogger(__name__)


def initial_model(settings: TrainingSettings, tokenizer: Tokenizer, data: TrainingSet) -> AsrModel:
    torch.manual_seed(settings.seed)
    model = AsrModel(replace(settings.model, vocab_size=tokenizer.size))
    if settings.finetune.model:
        take_weights(model, tokenizer, ModelFolder.load(Path(settings.finetune.model)))
    elif model.config.normalise_features:
        model.set_feature_statistics(*map(torch.as_tensor, data.feature_statistics()))
    return model


def take_weights(model: AsrModel, tokenizer: Tokenizer, source: ModelFolder) -> None:
    """Copy all that `source` has learnt. A token keeps its rows whatever its id is now."""
    old_ids = {piece: i for i, piece in enumerate(source.tokenizer.pieces)}
    shared = {i: old_ids[piece] for i, piece in enumerate(tokenizer.pieces) if piece in old_ids} | {0: 0}
    new_pieces = [piece for i, piece in enumerate(tokenizer.pieces) if i not in shared]
    learnt, weights = source.model.state_dict(), model.state_dict()
    reset = [name for name in weights if name not in learnt]
    misfits = [name for name in weights.keys() ^ learnt.keys() if name.startswith(("encoder.", "feature_"))]
    for name, value in weights.items():
        if name in reset:
            continue
        by_token = name.startswith(model.TOKEN_ROWS)
        if value.shape[by_token:] != learnt[name].shape[by_token:]:
            misfits.append(name)
        elif by_token:
            value[list(shared)] = learnt[name][list(shared.values())]
        else:
            value.copy_(learnt[name])
    require(
        not misfits and model.config.encoder.stacks() == source.model.config.encoder.stacks(),
        "finetune.model has another architecture than the model.* settings describe "
        f"({min(misfits, default='encoder')} differs); leave those settings out, and they are taken from it",
    )
    if new_pieces:
        shown = " ".join(new_pieces[:50]) + (" ..." if len(new_pieces) > 50 else "")
        log.info(f"{len(shared)} tokens keep their rows; {len(new_pieces)} start afresh: {shown}")
    if reset:
        log.info(f"Not in finetune.model, so starting afresh: {', '.join(sorted({n.split('.')[0] for n in reset}))}")


def freeze(model: AsrModel, parts: list[str]) -> None:
    names = [name for name, _ in model.named_modules() if name]
    for part in parts:
        known = ", ".join(
            name for name in names if name.count(".") == 0 or name.rpartition(".")[0].endswith(("encoder", "stacks"))
        )
        require(part in names, f"finetune.freeze: the model has no part called {part}; it has {known}")
        model.get_submodule(part).requires_grad_(False)
    require(any(parameter.requires_grad for parameter in model.parameters()), "finetune.freeze leaves nothing to train")
