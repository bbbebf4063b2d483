"""The user's own corpus: each path is recognised by its form."""

from functools import partial
from itertools import islice
from pathlib import Path

from asr_recipe.data.corpora import kaldi, lhotse_manifests, tables
from asr_recipe.data.corpora.commands import Commands
from asr_recipe.data.corpora.config import CorpusConfig, as_list
from asr_recipe.data.corpora.listing import Listing, Source, json_records, search_folders
from asr_recipe.errors import require

TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".tab", ".psv")
JSON_SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
FORMS = "a TSV or CSV table, a NeMo or Lhotse manifest, or a folder with Kaldi's wav.scp or with Lhotse manifests"


def find(corpus: CorpusConfig, commands: Commands) -> Listing:
    train = as_list(corpus.train)
    named = [("train", "train" if len(train) == 1 else f"train-{n}", path) for n, path in enumerate(train, start=1)]
    named += [(role, role, path) for role, path in (("dev", corpus.dev), ("test", corpus.test)) if path]
    listing = Listing([])
    for role, name, path in ((role, name, Path(path).absolute()) for role, name, path in named):
        require(path.exists(), f"corpus.{role}={path}: no such file or folder")
        if any(path.glob("cuts.[0-9]*.jsonl.gz")):
            require(role == "train", f"corpus.{role}={path}: a Shar folder can only be used for training")
            require(corpus.dev, f"corpus.dev must be set: nothing can be held out of the Shar folder {path}")
            listing.shar_folders[name] = path
        else:
            listing.sources.append(_source(role, name, path, corpus.root, commands))
    return listing


def _source(role: str, name: str, path: Path, root: str | None, commands: Commands) -> Source:
    setting = f"corpus.{role}={path}"
    folders = search_folders(path if path.is_dir() else path.parent, root)
    if (path / "wav.scp").exists():
        return Source(role, name, kaldi.files_of(path), partial(kaldi.read_folder, path, folders, commands))
    if path.is_file() and path.name.lower().endswith(TABLE_SUFFIXES):
        return Source(role, name, [path], partial(tables.read_table, path, folders))
    if path.is_dir():
        manifests = sorted(file.name for file in path.glob("[!.]*") if file.name.endswith(JSON_SUFFIXES))
        found = [file for file in manifests if "cuts" in file] or [file for file in manifests if "supervisions" in file]
        require(len(found) < 2, f"{setting} holds several manifests; name the one you mean: {', '.join(found)}")
        path = path / found[0] if found else path
    require(path.name.lower().endswith(JSON_SUFFIXES) and path.is_file(), f"{setting} is not {FORMS}")

    keys = {key for _, record in islice(json_records(path), 20) if isinstance(record, dict) for key in record}
    reader = lhotse_manifests.Reader(folders, commands)
    if keys & {"supervisions", "tracks"}:
        return Source(role, name, [path], partial(reader.read_cuts, path))
    if {"recording_id", "start"} <= keys and not tables.names_audio(keys):
        recordings = path.with_name(path.name.replace("supervisions", "recordings"))
        require(
            recordings != path and recordings.is_file(),
            f"{setting}: its recordings must lie beside it, under the same name with 'recordings' for 'supervisions'",
        )
        return Source(role, name, [path, recordings], partial(reader.read_supervisions, path, recordings))
    require("sources" not in keys, f"{setting} lists recordings without text: name the supervisions or cuts manifest")
    require(tables.names_audio(keys), f"{setting}: no record has NeMo's audio_filepath or Lhotse's supervisions")
    return Source(role, name, [path], partial(tables.read_json_lines, path, folders))
