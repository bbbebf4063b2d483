"""Settings that the recipe chooses for the user. They are plain overrides, which the user's own come after."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

from asr_recipe.config import Config, flatten, load_config
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.files import read_json, write_json
from asr_recipe.model.folder import CONFIG, ModelFolder
from asr_recipe.train.checkpoints import latest_checkpoint

log = logging.getLogger(__name__)


class Choices:
    """Made once: an experiment that has a checkpoint keeps those that it started with."""

    def __init__(self, overrides: dict[str, str], config_dir: Path | None) -> None:
        self._overrides, self._config_dir = overrides, config_dir
        self._given = load_config(overrides, config_dir)
        self._file = self._given.exp / "choices.json"
        self._settled = self._file.is_file() and latest_checkpoint(self._given.exp) is not None
        self._chosen: dict[str, str] = read_json(self._file) if self._settled else {}

    def config(self) -> Config:
        return load_config(self._chosen | self._overrides, self._config_dir) if self._chosen else self._given

    def fitted_to(self, corpus: PreparedCorpus) -> Config:
        return self.config()

    def store(self) -> None:
        write_json(self._file, self._chosen)
