import zlib

import numpy as np
import pytest
import soundfile
from lhotse import load_manifest

from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.manifests.prepare import prepare_corpus
from asr_recipe.files import read_json


class Workspace:
    """A folder of the user's files, and a work_dir beside it."""

    def __init__(self, tmp_path):
        self.folder, self.work = tmp_path / "我的 data", tmp_path / "work"
        self.folder.mkdir()

    def audio(self, name, seconds=1.0, rate=16000, channels=1):
        """Write noise that is particular to the name, and return it as (n, channels)."""
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        samples = rng.integers(-9000, 9000, (round(seconds * rate), channels), dtype=np.int16)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(self.folder / name, samples, rate)
        return samples.astype(np.float32) / 32768

    def text(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(text.encode())
        return str(self.folder / name)

    def table(self, name, *rows):
        return self.text(name, "".join("\t".join(map(str, row)) + "\n" for row in rows))

    def prepare(self, train=None, sample_rate=None, **settings):
        """Stage 1. A custom corpus gets a dev set of its own unless the test says otherwise."""
        if train and "dev" not in settings:
            if not (self.folder / "spare.wav").exists():
                self.audio("spare.wav")
            settings["dev"] = self.table("spare.tsv", ["audio", "text"], ["spare.wav", "spare"])
        return prepare_corpus(CorpusConfig(train=train, **settings), self.work, sample_rate)

    @staticmethod
    def cuts(manifest):
        return {cut.id: cut for cut in load_manifest(manifest)}

    @staticmethod
    def report(corpus):
        return read_json(corpus.folder / "report.json")

    def reasons(self, corpus, name="train"):
        return [(entry["id"], entry["reason"]) for entry in self.report(corpus)["sets"][name]["unusable"]]


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)
