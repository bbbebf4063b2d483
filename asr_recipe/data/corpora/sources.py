"""Stage 0: find the corpus and the noise, downloading and unpacking under work_dir what the user does not have."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from asr_recipe.audio import AUDIO_SUFFIXES
from asr_recipe.data.corpora import aishell, custom, demo, librispeech
from asr_recipe.data.corpora.config import MUSAN, CorpusConfig
from asr_recipe.data.corpora.download import Archive, fetch_archive
from asr_recipe.data.corpora.listing import Listing, Source, Utterance, files_under
from asr_recipe.errors import require
from asr_recipe.files import build_once, content_key

log = logging.getLogger(__name__)

CORPORA = {"librispeech": librispeech.find, "aishell": aishell.find, "custom": custom.find}
MUSAN_ARCHIVE = Archive("17/musan.tar.gz", "0c472d4fc0c5141eca47ad1ffeb2a7df")


def fetch_corpus(corpus: CorpusConfig, work_dir: Path) -> None:
    """Make sure that the corpus is on disk. Folders that the user names are only ever read."""
    work_dir = work_dir.absolute()
    before = set(work_dir.glob("corpora/*/*"))
    listing = find_corpus(corpus, work_dir)
    if set(work_dir.glob("corpora/*/*")) == before:
        log.info("Corpus: nothing to download or unpack, already done")
    else:
        log.info("Corpus: unpacked under %s", work_dir / "corpora")
    if listing.missing_parts:
        log.warning("The corpus is partial. Missing: %s", ", ".join(listing.missing_parts))


def find_corpus(corpus: CorpusConfig, work_dir: Path) -> Listing:
    """The corpus's sources, fetched first if need be."""
    for key, folder in (("root", corpus.root), ("noise", None if corpus.noise == MUSAN else corpus.noise)):
        require(folder is None or Path(folder).is_dir(), f"corpus.{key}={folder}: no such folder")
    word_times = Path(corpus.word_times) if corpus.word_times else None
    require(word_times is None or word_times.is_file(), f"corpus.word_times={word_times}: no such file")

    root = Path(corpus.root) if corpus.root else None
    if corpus.demo:
        root = work_dir / "corpora" / f"demo-{corpus.name}-{content_key(demo.archive_path(corpus.name))}"
        build_once(root, partial(demo.unpack_demo, corpus.name))
        word_times = word_times or root / demo.WORD_TIMES
    listing = CORPORA[corpus.name](corpus, root, work_dir)
    listing.word_times = word_times
    if corpus.noise:
        noise = fetch_archive(MUSAN_ARCHIVE, corpus.mirror, work_dir) if corpus.noise == MUSAN else Path(corpus.noise)
        listing.sources.append(Source("noise", "noise", [noise], partial(_read_noise, noise)))
    return listing


def _read_noise(folder: Path) -> Iterator[Utterance]:
    files = [file for file in files_under(folder) if Path(file).suffix.lower() in AUDIO_SUFFIXES]
    require(files, f"corpus.noise={folder} holds no audio files; corpus.noise=null trains without noise")
    return (Utterance(f"noise-{Path(file).stem}", file, text="", audio=file, id_given=False) for file in files)
