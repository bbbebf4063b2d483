"""What stage 1 hands to the later stages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_recipe.files import key_of, read_json

DESCRIPTION = "corpus.json"
HELD_OUT = "held out of training"


@dataclass(frozen=True)
class PreparedCorpus:
    """Lhotse cut manifests (gzipped JSONL), each cut with one supervision that spans it and holds the raw text.

    Training cuts' audio has been decoded once; a cut that came with features may have no audio. Dev and test sets
    keep every utterance, readable or not. Ids are unique within a manifest. Read audio with cuts.load_samples.
    """

    key: str  # changes whenever the manifests or the audio behind them do
    folder: Path  # also holds report.txt and report.json
    sample_rate: int  # the rate that the model works at; recordings keep their own
    train: list[Path]  # one manifest, or Lhotse Shar folder, for each training source
    dev: dict[str, Path]
    test: dict[str, Path]
    noise: Path | None  # cuts of at most 10 s, without supervisions
    missing_parts: list[str]  # not empty for a partial corpus
    digests: dict[Path, str]  # of each manifest and its audio, so that a change to one set leaves the others' features
    training_key: str  # of the training audio, text and noise, wherever the files lie

    def training_amounts(self) -> list[list[float]]:
        """Each source's utterances and hours. Unlike `training_key`, these do not change with the noise."""
        return [[facts["utterances"], facts["hours"]] for facts in self._sets() if facts["role"] == "train"]

    def dev_is_held_out(self) -> bool:
        """Whether it was cut from the training data, for want of one."""
        return any(HELD_OUT in (facts["note"] or "") for facts in self._sets())

    def _sets(self) -> list[dict[str, Any]]:
        return list(read_json(self.folder / "report.json")["sets"].values())

    @staticmethod
    def load(folder: Path) -> "PreparedCorpus":
        stored = read_json(folder / DESCRIPTION)

        def manifests(role: str) -> dict[str, Path]:
            return {name: folder / file for name, file in stored[role].items()}

        train = manifests("train")
        return PreparedCorpus(
            key=key_of(stored["sample_rate"], stored["digests"]),
            folder=folder,
            sample_rate=stored["sample_rate"],
            train=[train[name] for name in sorted(train, key=lambda name: (len(name), name))],  # train-2 < train-10
            dev=manifests("dev"),
            test=manifests("test"),
            noise=manifests("noise").get("noise"),
            missing_parts=stored["missing_parts"],
            digests={folder / file: digest for file, digest in stored["digests"].items()},
            training_key=stored["training_key"],
        )
