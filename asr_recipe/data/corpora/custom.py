"""The user's own corpus: each path is recognised by its form."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from asr_recipe.data.corpora import kaldi, lhotse_manifests, tables
from asr_recipe.data.corpora.config import CorpusConfig, as_list
from asr_recipe.data.corpora.finder import Finder
from asr_recipe.data.corpora.listing import Listing, Source, Utterance
from asr_recipe.data.corpora.rows import json_rows
from asr_recipe.data.cuts import shard_manifests
from asr_recipe.errors import require

TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".tab", ".psv")
JSON_SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
FORMS = "a TSV or CSV table, a NeMo or Lhotse manifest, or a folder with Kaldi's wav.scp or with Lhotse manifests"


def find(corpus: CorpusConfig, root: Path | None, work_dir: Path) -> Listing:
    """`root` is the first place to look for relative audio paths."""
    train = as_list(corpus.train)
    named = [("train", "train" if len(train) == 1 else f"train-{n}", path) for n, path in enumerate(train, start=1)]
    named += [(role, role, path) for role, path in (("dev", corpus.dev), ("test", corpus.test)) if path]
    listing = Listing([])
    command_outputs = work_dir / "data" / "command-audio" if corpus.allow_commands else None
    for role, name, given in named:
        path = Path(given).absolute()
        setting = f"corpus.{role}={path}"
        require(path.exists(), f"{setting}: no such file or folder")
        if shard_manifests(path):
            require(role == "train", f"{setting}: a Shar folder can only be used for training")
            require(corpus.dev, f"corpus.dev must be set: nothing can be held out of the Shar folder {path}")
            listing.shar_folders[name] = path
        else:
            read, files = _reader(path, setting)
            finder = Finder(path if path.is_dir() else path.parent, root, listing, command_outputs)
            listing.sources.append(Source(role, name, files, partial(read, finder, *files)))
    return listing


def _reader(path: Path, setting: str) -> tuple[Callable[..., Iterator[Utterance]], list[Path]]:
    """The function that reads this form, and the files that it takes after a Finder."""
    if (path / "wav.scp").exists():
        return kaldi.read_folder, kaldi.files_of(path)
    if path.is_file() and path.name.lower().endswith(TABLE_SUFFIXES):
        return tables.read_table, [path]
    if path.is_dir():
        manifests = sorted(file.name for file in path.glob("[!.]*") if file.name.endswith(JSON_SUFFIXES))
        found = [file for file in manifests if "cuts" in file] or [file for file in manifests if "supervisions" in file]
        require(len(found) < 2, f"{setting} holds several manifests; name the one you mean: {', '.join(found)}")
        path = path / found[0] if found else path
    require(path.name.lower().endswith(JSON_SUFFIXES) and path.is_file(), f"{setting} is not {FORMS}")

    keys = {key for row in islice(json_rows(path), 20) for key in row.cells}
    if keys & {"supervisions", "tracks"}:
        return lhotse_manifests.read_cuts, [path]
    if "audio" in tables.COLUMNS.found_in(tuple(keys)):
        return tables.read_json_lines, [path]
    require("sources" not in keys, f"{setting} lists recordings without text: name the supervisions or cuts manifest")
    require("recording_id" in keys, f"{setting}: no record has NeMo's audio_filepath or Lhotse's supervisions")
    recordings = path.with_name(path.name.replace("supervisions", "recordings"))
    require(
        recordings != path and recordings.is_file(),
        f"{setting}: its recordings must lie beside it, under the same name with 'recordings' for 'supervisions'",
    )
    return lhotse_manifests.read_supervisions, [path, recordings]
