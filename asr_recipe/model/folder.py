"""The model folder: weights, a versioned config and the tokenizer. It is all that inference and export need."""

from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from asr_recipe.errors import UserError, require
from asr_recipe.files import content_key, read_json, write_json, written_whole
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class ModelFolder:
    model: AsrModel
    tokenizer: Tokenizer  # it carries the text policy
    sample_rate: int
    origin: str = ""  # where the weights came from, in words

    def save(self, folder: Path) -> None:
        """Write the folder whole. Only an earlier model folder, with nothing else in it, is ever replaced."""
        require(_is_replaceable(folder), f"{folder}: exists and holds other files than a model's; choose a new folder")
        with written_whole(folder) as scratch:
            scratch.mkdir()
            weights = {
                name: value.detach().cpu().clone().contiguous() for name, value in self.model.state_dict().items()
            }
            save_file(weights, scratch / WEIGHTS)
            tokenizer_file = self.tokenizer.save(scratch)
            config = {
                "format_version": FORMAT_VERSION,
                "origin": self.origin,
                "model": asdict(self.model.config),
                "features": {"sample_rate": self.sample_rate},
                "text": asdict(self.tokenizer.policy),
                "tokenizer": {"file": tokenizer_file.name, "key": content_key(tokenizer_file)},
            }
            write_json(scratch / CONFIG, config)
            (scratch / WEIGHTS).chmod((scratch / CONFIG).stat().st_mode)  # safetensors ignores the umask

    @staticmethod
    def load(folder: Path) -> "ModelFolder":
        """On the CPU, in float32."""
        require(
            (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file(),
            f"{folder}: not a model folder, which has {CONFIG} and {WEIGHTS}. Stage 5 writes one to exp/model, "
            "and `asr-recipe import-icefall` makes one from an icefall checkpoint",
        )
        config = read_json(folder / CONFIG)
        try:
            require(
                config["format_version"] <= FORMAT_VERSION,
                f"{folder}: written by a newer asr-recipe (format {config['format_version']}); upgrade to open it",
            )
            tokenizer_file = folder / Path(config["tokenizer"]["file"]).name
            require(
                tokenizer_file.is_file() and content_key(tokenizer_file) == config["tokenizer"]["key"],
                f"{tokenizer_file}: missing, or not the tokenizer that this model was trained with",
            )
            tokenizer = Tokenizer.load(tokenizer_file, TextConfig(**config["text"]))
            model = AsrModel(
                ModelConfig(**config["model"] | {"encoder": ZipformerConfig(**config["model"]["encoder"])})
            )
            sample_rate, origin = config["features"]["sample_rate"], config["origin"]
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / CONFIG}: not a model config of asr-recipe ({error!r})") from error
        try:
            model.load_state_dict(load_file(folder / WEIGHTS))
        except (SafetensorError, RuntimeError) as error:
            raise UserError(f"{folder / WEIGHTS}: damaged, or not this model's weights ({error!s:.300})") from error
        return ModelFolder(model.eval(), tokenizer, sample_rate, origin)


def _is_replaceable(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    names = {file.name for file in folder.iterdir()}
    if not {CONFIG, WEIGHTS} <= names:
        return not names
    config = read_json(folder / CONFIG)
    return "format_version" in config and names <= {CONFIG, WEIGHTS, config["tokenizer"]["file"]}
