"""The recipe's settings, and how `key=value` arguments become them."""

import difflib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.feeding.feature_store import FeatureConfig
from asr_recipe.errors import UserError, require
from asr_recipe.evaluate.test_sets import DecodeConfig
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.vocabulary import VocabConfig
from asr_recipe.train.average import AverageConfig
from asr_recipe.train.config import TrainingSettings

GROUPS = ("recipe", "vocab", "model")
# These never pass through Hydra's grammar, which rejects "~", brackets, "=" and most of the world's letters.
PATH_KEYS = (
    *("work_dir", "exp_dir", "vocab.model", "finetune.model", "decode.hotwords", "decode.lm", "decode.align_model"),
    *("corpus.root", "corpus.train", "corpus.dev", "corpus.test", "corpus.noise", "corpus.word_times"),
)


@dataclass
class Config(TrainingSettings):
    work_dir: str = "work"  # prepared data goes to data/ in it, which experiments share
    exp_dir: str | None = None  # null is exp/ in work_dir
    fit_to_data: bool = False  # choose the model, vocabulary and schedule from the corpus and the hardware
    corpus: CorpusConfig = field(default_factory=lambda: CorpusConfig("librispeech"))
    features: FeatureConfig = field(default_factory=FeatureConfig)
    text: TextConfig = field(default_factory=TextConfig)
    vocab: VocabConfig = field(default_factory=VocabConfig)
    average: AverageConfig = field(default_factory=AverageConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.decode.check(self.model)
        source = self.finetune.model
        require(
            not source or not (Path(source) == self.exp / "model" or Path(source).parent == self.exp / "checkpoints"),
            f"finetune.model={source} belongs to this experiment, which would replace it; set another exp_dir",
        )

    @property
    def work(self) -> Path:
        return Path(self.work_dir)

    @property
    def exp(self) -> Path:
        return Path(self.exp_dir) if self.exp_dir else self.work / "exp"


ConfigStore.instance().store("schema", Config)
OmegaConf.register_new_resolver("above_zero", lambda value: value > 0, replace=True)


def parse_overrides(arguments: list[str]) -> dict[str, str]:
    """`key=value` arguments as a mapping; a later one wins."""
    for argument in arguments:
        require(
            "=" in argument, f"{argument}: expected key=value, such as recipe=librispeech (quote a path with spaces)"
        )
    return {key.lstrip("+"): value for key, _, value in (argument.partition("=") for argument in arguments)}


def load_config(overrides: dict[str, str], config_dir: Path | None = None) -> Config:
    """`config_dir` may hold the user's own recipe/, model/ and vocab/ files."""
    _check_keys(overrides, config_dir)
    for_hydra = [f"{key}={value}" for key, value in overrides.items() if key not in PATH_KEYS]
    if config_dir:
        for_hydra.append(_search_path(config_dir))
    try:
        with initialize_config_module("asr_recipe.conf", version_base="1.3"):
            composed = compose("config", for_hydra)
        for key in PATH_KEYS:
            path = _parse_path(key, overrides[key]) if key in overrides else OmegaConf.select(composed, key)
            OmegaConf.update(composed, key, _absolute(key, path), merge=False)
        config = OmegaConf.to_object(composed)
    except (HydraException, OmegaConfBaseException) as error:
        lines = (str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause)
        culprit = getattr(error, "full_key", None)
        raise UserError(f"bad setting{f' {culprit}' if culprit else ''}: {': '.join(lines)}") from error
    assert isinstance(config, Config)
    return config


def keys_in_own_files(overrides: dict[str, str], config_dir: Path) -> set[str]:
    """The settings, and the model or vocab group, that those of the user's files which are in use set."""
    for_hydra = [*(f"{group}={overrides[group]}" for group in GROUPS if group in overrides), _search_path(config_dir)]
    with initialize_config_module("asr_recipe.conf", version_base="1.3"):
        used = GlobalHydra.instance().config_loader().compute_defaults_list("config", for_hydra, RunMode.RUN).defaults
    keys: set[str] = set()
    for each in used:
        if (file := config_dir / f"{str(each.config_path).removesuffix('.yaml')}.yaml").is_file():
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
            groups = (key for entry in content.pop("defaults", []) if isinstance(entry, dict) for key in entry)
            keys |= {group.split("/")[-1].partition("@")[0] for group in groups} & {"model", "vocab"}
            keys |= dict(flatten(content, each.package or "")).keys()
    return keys


def _search_path(config_dir: Path) -> str:
    return f"hydra.searchpath=['file://{config_dir.resolve()}']"


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested dict's leaves, under their dotted keys."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from flatten(inner, f"{prefix}.{name}" if prefix else name)
    else:
        yield prefix, value


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(asdict(config))


def _check_keys(overrides: dict[str, str], config_dir: Path | None) -> None:
    keys = [*GROUPS, *dict(flatten(OmegaConf.to_container(OmegaConf.structured(Config))))]
    for key, value in overrides.items():
        if key not in keys:
            close = [known for known in keys if known.endswith(f".{key}")] or difflib.get_close_matches(key, keys, 1)
            hint = f"did you mean {' or '.join(close)}?" if close else "`asr-recipe run --show-config` lists them all"
            raise UserError(f"{key} is not a setting; {hint}")
        require(key != "model.vocab_size", "model.vocab_size follows the tokenizer; set vocab.size")
        is_list = "," in value and value[0] not in "['\"" and key not in PATH_KEYS
        require(not is_list, f"{key}={value}: write a list as [{value}], or add --multirun to try each value")
        if key in GROUPS:
            folders = [Path(str(files("asr_recipe.conf"))), *filter(None, [config_dir])]
            choices = sorted(file.stem for folder in folders for file in (folder / key).glob("*.yaml"))
            require(value in choices, f"{key}={value} is not one of: {', '.join(choices)}")
            require(choices.count(value) < 2, f"{config_dir}/{key}/{value}.yaml has a built-in's name; rename it")


def _parse_path(key: str, text: str) -> str | list[str] | None:
    def unquoted(text: str) -> str:
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text

    require(text, f"{key}= needs a path, or null")
    if key == "corpus.train" and text[0] + text[-1] == "[]" and not Path(text).exists():
        return [unquoted(item.strip()) for item in text[1:-1].split(",")]
    return None if text == "null" else unquoted(text)


def _absolute(key: str, value: Any) -> Any:
    if value is None or (key, value) == ("corpus.noise", "musan"):
        return value
    if not isinstance(value, str):
        return [_absolute(key, item) for item in value]
    return str(Path(value).expanduser().resolve()).replace("${", r"\${")
