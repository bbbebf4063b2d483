"""Settings that the recipe chooses for the user. They are plain overrides, and the user's own come after them."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr_recipe.config import flatten, keys_in_own_files, load_config
from asr_recipe.errors import require
from asr_recipe.files import read_json, write_json
from asr_recipe.model.folder import CONFIG, ModelFolder
from asr_recipe.text.policy import is_cjk
from asr_recipe.train.batch_size import CPU_BATCH_SECONDS
from asr_recipe.train.checkpoints import latest_checkpoint
from asr_recipe.train.world import choose_device

log = logging.getLogger(__name__)

LITTLE_SPEECH = 2  # hours
INHERITED = ("model", "vocab", "text", "features")  # by fine-tuning, whatever a recipe file says


class Choices:
    """Made once: an experiment that has a checkpoint keeps those that it started with."""

    def __init__(self, overrides: dict[str, str], config_dir: Path | None) -> None:
        self.overrides, self._config_dir = overrides, config_dir
        self.config = load_config(overrides, config_dir)
        self._file = self.config.exp / "choices.json"
        self._chosen: dict[str, str] = {}
        own = keys_in_own_files(overrides, config_dir) if config_dir else set()
        self._in_files = {key for key in own if not (self.config.finetune.model and key.startswith(INHERITED))}
        self.given = self._in_files | overrides.keys()
        checkpoint = latest_checkpoint(self.config.exp) if self._file.is_file() else None
        self._settled = checkpoint is not None
        if checkpoint:
            stored = read_json(self._file)
            if "vocab.model" in stored and not Path(stored["vocab.model"]).exists():  # finetune.model has moved
                stored["vocab.model"] = tokenizer_file(checkpoint.folder)
            self._add(stored)
        elif self.config.finetune.model:
            require("model" not in overrides, "finetune.model brings its own architecture: leave out model=")
            self._choose(for_finetuning(Path(self.config.finetune.model)))
            self._say("Fine-tuning", quiet=("model.", "text."))

    def fit_to_data(self, hours: float, epoch_hours: float, texts: Callable[[], list[str]]) -> None:
        """`hours` and `texts` are the training set's before speed perturbation, and `epoch_hours` after."""
        if not self.config.fit_to_data:
            return
        on_gpu, said = choose_device(self.config.train.device).type == "cuda", tuple(self._chosen)
        if self._settled:
            fitting = str(for_run_length(hours, on_gpu)["train.step_seconds"])
            if (kept := self._chosen.get("train.step_seconds", fitting)) != fitting:
                log.warning(
                    f"This run keeps the choices that it started with, such as train.step_seconds={kept}. "
                    f"On a {'GPU' if on_gpu else 'CPU'}, a new exp_dir would get others"
                )
            return
        self._choose(length := for_run_length(hours, on_gpu))
        config = self.config  # with the length and the step that were chosen, or the user's own
        train = config.train
        seen = train.max_steps * train.step_seconds / 3600 if train.max_steps else train.epochs * epoch_hours
        self._choose(for_masking(max(seen, length["train.epochs"] * epoch_hours)))  # a short trial may be continued
        if not config.finetune.model:
            steps = max(1.0, 3600 * epoch_hours / train.step_seconds)
            settings = for_model_size(hours, on_gpu) | for_learning_rate(steps)
            settings |= for_vocabulary(hours, [config.text.normalise(text) for text in texts()])
            if not config.model.durations:
                # One token a frame, as the searches have it. Otherwise repeated words are often run together.
                settings["loss.rnnt_type"] = "modified"
            self._choose(settings)
        self._say(f"For {hours:.3g} h of speech on a {'GPU' if on_gpu else 'CPU'}", quiet=said)
        if "train.epochs" in self.overrides.keys() - self._in_files:  # for a trial that is continued without it
            self._chosen["train.epochs"] = str(length["train.epochs"])

    @property
    def are_pending(self) -> bool:
        return self.config.fit_to_data and not self._settled

    def store(self) -> None:
        write_json(self._file, self._chosen)

    def _choose(self, settings: dict[str, Any]) -> None:
        own_vocabulary = self.given & {"vocab", "vocab.kind", "vocab.size", "vocab.model"}
        taken = self.given | ({"vocab.model", "vocab.kind"} if own_vocabulary else set())
        chosen = {
            key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            for key, value in settings.items()
            if not {key, key.partition(".")[0]} & taken and key not in self._chosen
        }
        self._add(chosen)

    def _say(self, reason: str, quiet: tuple[str, ...]) -> None:
        if shown := [f"{key}={value}" for key, value in self._chosen.items() if not key.startswith(quiet)]:
            log.info(f"{reason}, chose (each can be overridden): {' '.join(shown)}")

    def _add(self, chosen: dict[str, str]) -> None:
        self._chosen |= chosen
        self.config = load_config(self._chosen | self.overrides, self._config_dir)


def tokenizer_file(model_folder: Path) -> str:
    return str(model_folder / read_json(model_folder / CONFIG)["tokenizer"]["file"])


def for_finetuning(folder: Path) -> dict[str, Any]:
    source = ModelFolder.load(folder)
    model = source.model.config
    derived = ("model.ctc", "model.attention_decoder", "model.vocab_size")
    inherited = dict(flatten({"model": asdict(model), "text": asdict(source.tokenizer.policy)}))
    return {key: value for key, value in inherited.items() if key not in derived} | {
        "features.sample_rate": source.sample_rate,
        "vocab.model": tokenizer_file(folder),
        "vocab.extend": True,
        "loss.ctc_weight": 0.3 if model.ctc else 0,
        "loss.attention_weight": 0.8 if model.attention_decoder else 0,
        "train.optimiser": "scaled_adam",
        "schedule.kind": "plan",
        "schedule.lr": 0.01,
        # The model is past its warm-ups already.
        "schedule.loss_warmup": 0,
        "schedule.latency_start": 0,
        "schedule.regulariser_start": 100000,
    }


def for_model_size(hours: float, on_gpu: bool) -> dict[str, Any]:
    on_a_gpu = "xs" if hours < 50 else "s" if hours < 400 else "m"
    return {"model": "tiny" if hours < LITTLE_SPEECH else on_a_gpu if on_gpu else "mini"}


def for_learning_rate(steps_per_epoch: float) -> dict[str, Any]:
    """Steps are relative to the weights, which so forget in about 1 / lr^2 steps: keep that a share of an epoch."""
    return {"schedule.lr": round(min(0.04, max(0.01, 0.8 / steps_per_epoch**0.5)), 3)}


def for_vocabulary(hours: float, texts: list[str]) -> dict[str, Any]:
    """A token must be heard often enough to be learnt, so little audio gets few pieces."""
    characters = set().union(*texts)
    cjk = sum(map(is_cjk, characters))
    pieces = max(len(characters) - cjk + 20, min(500, round(70 * hours**0.35)))
    if cjk > len(characters) / 4:
        return {"vocab": "char_bpe2000", "vocab.size": 259 + cjk + pieces}
    # With little speech, a transducer over whole words never learns that one can come twice in a row.
    return {"vocab.size": cjk + pieces} | ({"vocab.kind": "char"} if hours < LITTLE_SPEECH else {})


def for_run_length(hours: float, on_gpu: bool) -> dict[str, Any]:
    step_seconds = min(4000, 100 * hours**0.55) if on_gpu else min(CPU_BATCH_SECONDS, 32 * hours**0.4)
    epochs = 30 if on_gpu else max(3, min(20, round(50 / hours)))
    return {"train.step_seconds": max(20, round(step_seconds)), "train.epochs": epochs}


def for_masking(hours_seen: float) -> dict[str, Any]:
    """In a short run, icefall's SpecAugment costs more than it gives."""
    light = {"augment.time_warp": 0, "augment.frequency_mask_width": 12, "augment.time_mask_fraction": 0.05}
    return light if hours_seen < 1000 else {}
