"""What stage 1 hands to the later stages."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PreparedCorpus:
    """Lhotse cut manifests (gzipped JSONL), each cut with one supervision that spans it and holds the raw text.

    Training cuts are known to have readable headers. Dev and test sets keep every utterance, readable or not.
    """

    key: str  # changes whenever the settings or the inputs do
    folder: Path
    sample_rate: int  # the rate that the model works at; recordings keep their own
    train: list[Path]  # one manifest for each training source
    dev: dict[str, Path]
    test: dict[str, Path]
    noise: Path | None  # cuts of at most 10 s, without supervisions
    missing_parts: list[str]  # not empty for a partial corpus
