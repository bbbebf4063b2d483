"""LibriSpeech: <part>/<speaker>/<chapter>/<id>.flac, with a *.trans.txt for each chapter."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from asr_recipe.data.corpora.config import CorpusConfig, as_list
from asr_recipe.data.corpora.download import Archive, fetch_archive
from asr_recipe.data.corpora.listing import Listing, Source, Utterance, files_under, read_transcripts
from asr_recipe.errors import require, require_choice

MD5 = {
    "train-clean-100": "2a93770f6d5c6c964bc36631d331a522",
    "train-clean-360": "c0e676e450a7ff2f54aeade5171606fa",
    "train-other-500": "d1a0fd59409feb2c614ce4d30c387708",
    "dev-clean": "42e2234ba48799c1f50f24a7926300a1",
    "dev-other": "c8d0bcc9cca99d4f8b62fcc847357931",
    "test-clean": "32fa31d27d2e1cad72775fee3f4849a9",
    "test-other": "fb5a50374b501bb3bac4815ee91d3135",
}
DEMO_PARTS = ["train-clean-100", "dev-clean", "test-clean"]


def find(corpus: CorpusConfig, root: Path | None, work_dir: Path) -> Listing:
    """The parts under `root` (the LibriSpeech folder or its parent); without a root they are downloaded."""
    if root and (root / "LibriSpeech").is_dir():
        root /= "LibriSpeech"
    folders = {part: root / part if root else _download(part, corpus, work_dir) for part in _parts(corpus, root)}
    found = {part: folder for part, folder in folders.items() if folder.is_dir()}
    require(
        any(_role(part) == "train" for part in found),
        f"corpus.root={corpus.root} holds none of LibriSpeech's training parts: "
        f"expected a folder named {' or '.join(part for part in folders if _role(part) == 'train')}",
    )
    sources = [
        Source(_role(part), "train" if _role(part) == "train" else part, [folder], partial(read_part, folder))
        for part, folder in found.items()
    ]
    return Listing(sources, missing_parts=[part for part in folders if part not in found])


def read_part(folder: Path) -> Iterator[Utterance]:
    files = files_under(folder)
    audio = {Path(file).stem: file for file in files if file.endswith(".flac")}
    transcribed = set()
    for transcript in (file for file in files if file.endswith(".trans.txt")):
        for utterance in read_transcripts(Path(transcript)):
            utterance.audio, utterance.speaker = audio.get(utterance.id), utterance.id.partition("-")[0]
            transcribed.add(utterance.id)
            yield utterance
    yield from (Utterance(id, file, audio=file) for id, file in audio.items() if id not in transcribed)


def _parts(corpus: CorpusConfig, root: Path | None) -> list[str]:
    """corpus.parts, and every usual part of each role (train, dev, test) for which it names none."""
    usual = DEMO_PARTS if corpus.demo else list(MD5)
    named = as_list(corpus.parts)
    # Other parts in the same layout, such as Mini LibriSpeech's train-clean-5, can be named too.
    present = [path.name for role in ("train", "dev", "test") for path in root.glob(f"{role}-*/")] if root else []
    for part in named:
        require_choice("corpus.parts", part, dict.fromkeys(usual + sorted(present)))
    return sorted(named) + [part for part in usual if _role(part) not in map(_role, named)]


def _role(part: str) -> str:
    return part.partition("-")[0]


def _download(part: str, corpus: CorpusConfig, work_dir: Path) -> Path:
    return fetch_archive(Archive(f"12/{part}.tar.gz", MD5[part]), corpus.mirror, work_dir) / "LibriSpeech" / part
