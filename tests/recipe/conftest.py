"""A corpus of tones and a very small model, to run the real command in seconds."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from safetensors.torch import load_file

from asr_recipe.cli import main
from asr_recipe.train.checkpoints import latest_checkpoint

WORDS = {"LOW": 300, "MID": 900, "HIGH": 2500}


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """train.tsv, and dev.tsv and test.tsv of one and three utterances."""
    folder, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    for name, count in ("train", 12), ("dev", 1), ("test", 3):
        rows = ["audio\ttext"]
        for i in range(count):
            words = rng.choice(list(WORDS), rng.integers(2, 6))
            audio = np.concatenate([np.sin(2 * np.pi * WORDS[word] * np.arange(4000) / 16000) for word in words])
            soundfile.write(folder / f"{name}{i}.wav", 0.3 * audio + rng.normal(0, 0.01, len(audio)), 16000)
            rows.append(f"{name}{i}.wav\t{' '.join(words)}")
        (folder / f"{name}.tsv").write_text("\n".join(rows))
    return folder


class Experiment:
    def __init__(self, tones, folder):
        self.tones, self.folder, self.processes = tones, folder, []
        self.log_file = folder.with_suffix(".log")

    def arguments(self, *more):
        corpus = [f"corpus.{name}={self.tones / name}.tsv" for name in ("train", "dev", "test")]
        folders = [f"work_dir={self.tones / 'work'}", f"exp_dir={self.folder}"]
        return ["--config-dir", str(Path(__file__).parent / "conf"), "recipe=quick", *corpus, *folders, *more]

    def run(self, *more):
        """In this process, up to stage 4 unless told otherwise."""
        return main(["run", "--stop-stage", "4", *self.arguments(*more)])

    def start(self, *more, command=("-m", "asr_recipe", "run", "--stop-stage", "4"), **options):
        with self.log_file.open("a") as log:
            command = [sys.executable, *command, *self.arguments(*more)]
            self.processes.append(subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options))
        return self.processes[-1]

    def wait_for_step(self, step):
        deadline = time.monotonic() + 180
        while not any(int(path.name[5:]) >= step for path in self.folder.glob("checkpoints/step-*")):
            assert time.monotonic() < deadline and self.processes[-1].poll() is None, self.log
            time.sleep(0.01)

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def checkpoint(self):
        return latest_checkpoint(self.folder)

    def weights(self):
        return load_file(self.checkpoint.folder / "model.safetensors")


@pytest.fixture
def experiment(tones, tmp_path):
    """Makes experiments by name, over shared data."""
    made = []

    def make(name="exp"):
        made.append(Experiment(tones, tmp_path / name))
        return made[-1]

    yield make
    for process in (process for each in made for process in each.processes):
        process.terminate()
        process.wait()
