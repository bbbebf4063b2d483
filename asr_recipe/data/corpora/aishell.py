"""AISHELL-1: wav/<part>/<speaker>/<id>.wav, or still packed as wav/<speaker>.tar.gz, and one transcript file."""

from collections import defaultdict
from functools import cache, partial
from pathlib import Path

from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.corpora.download import Archive, fetch_archive, unpack
from asr_recipe.data.corpora.listing import Listing, Source, Utterance, files_under, read_transcripts
from asr_recipe.errors import require
from asr_recipe.files import build_once, key_of
from asr_recipe.progress import progress

ARCHIVE = Archive("33/data_aishell.tgz", "2f494334227864a8a8fec932999db9d8")
TRANSCRIPT = "transcript/aishell_transcript_v0.8.txt"
PARTS = ("train", "dev", "test")


def find(corpus: CorpusConfig, root: Path | None, work_dir: Path) -> Listing:
    """The parts under `root` (the data_aishell folder or its parent); without a root the corpus is downloaded."""
    root = root or fetch_archive(ARCHIVE, corpus.mirror, work_dir)
    if (root / "data_aishell").is_dir():
        root /= "data_aishell"
    require((root / TRANSCRIPT).is_file(), f"corpus.root={corpus.root} is not AISHELL-1: it has no {TRANSCRIPT}")
    wav_folders = [root / "wav", *_unpack_speakers(root / "wav", work_dir)]
    folders = {part: [wav / part for wav in wav_folders if (wav / part).is_dir()] for part in PARTS}
    require(folders["train"], f"{root / 'wav'} holds no training audio: expected train/ or speakers' .tar.gz files")

    read_all = cache(partial(_read, root / TRANSCRIPT, folders))

    def source(part: str) -> Source:
        return Source(part, part, [root / TRANSCRIPT, *folders.get(part, [])], lambda: read_all()[part])

    sources = [source(part) for part in PARTS if folders[part]]
    return Listing([*sources, source("unassigned")], missing_parts=[part for part in PARTS if not folders[part]])


def _unpack_speakers(wav: Path, work_dir: Path) -> list[Path]:
    """Unpack, under work_dir, the speakers that are only there as archives."""
    unpacked = {speaker.name for speaker in wav.glob("*/*")}
    folders = []
    for archive in progress(sorted(wav.glob("[!.]*.tar.gz")), "Unpacking speakers"):
        speaker, status = archive.name.removesuffix(".tar.gz"), archive.stat()
        if speaker not in unpacked:
            key = key_of(status.st_size, status.st_mtime_ns)
            folders.append(work_dir / "corpora" / "aishell-speakers" / f"{speaker}-{key}")
            build_once(folders[-1], partial(unpack, archive))
    return folders


def _read(transcript: Path, folders: dict[str, list[Path]]) -> dict[str, list[Utterance]]:
    """Utterances by part. Only its audio's place tells a line's part, so text without audio is "unassigned"."""
    audio = {
        file.stem: (part, file)
        for part in PARTS
        for folder in folders[part]
        for file in map(Path, files_under(folder))
        if file.suffix == ".wav"
    }
    utterances = list(read_transcripts(transcript))
    transcribed = {utterance.id for utterance in utterances}
    utterances += [Utterance(id, str(file)) for id, (_, file) in audio.items() if id not in transcribed]
    parts = defaultdict(list)
    for utterance in utterances:
        part = "unassigned"
        if utterance.id in audio:
            part, file = audio[utterance.id]
            utterance.audio, utterance.speaker = str(file), file.parent.name
        parts[part].append(utterance)
    return parts
