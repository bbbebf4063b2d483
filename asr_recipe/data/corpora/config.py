"""Which corpus to use, and where it is."""

from dataclasses import dataclass
from typing import Any

from asr_recipe.errors import require, require_choice

MUSAN = "musan"


@dataclass
class CorpusConfig:
    name: str = "custom"  # librispeech, aishell or custom
    demo: bool = False  # the small synthetic stand-in for librispeech or aishell that ships in the package
    root: str | None = None  # an existing copy, or null to download; for custom, where relative audio paths start
    parts: Any = None  # librispeech: a part or a list of parts; null for all
    train: Any = None  # custom: a table, manifest, Kaldi data folder or Shar folder, or a list of them
    dev: str | None = None  # custom: null holds out some training speakers or recordings
    test: str | None = None  # custom: optional
    noise: str | None = None  # a folder of audio to mix into training, "musan" to download MUSAN, or null for none
    word_times: str | None = None  # a CTM file of reference word times, for measuring emission delay
    allow_commands: bool = False  # run the shell commands in a wav.scp or Lhotse manifest
    mirror: str = "https://www.openslr.org/resources"  # where downloads come from

    def __post_init__(self) -> None:
        require_choice("corpus.name", self.name, ["librispeech", "aishell", "custom"])
        if self.name == "custom":
            require(self.train, "corpus.train is not set: name a table, a manifest or a Kaldi data folder")
            require(not self.demo, "corpus.demo=true needs corpus.name=librispeech or aishell")
        else:
            for key in ("train", "dev", "test"):
                require(not getattr(self, key), f"corpus.{key} is for your own data: add recipe=custom")
        require(
            not (self.demo and self.root), "the demo takes no corpus.root: add recipe=librispeech or recipe=aishell"
        )
        require(not self.parts or self.name == "librispeech", f"corpus.parts is for librispeech, not {self.name}")


def as_list(value: Any) -> list[str]:
    """The entries of a setting that may be null, one value or a list."""
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return list(dict.fromkeys(map(str, entries)))
