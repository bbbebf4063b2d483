"""What version 0.1.0 wrote must go on working. It made `format_1`, from tones, by `asr-recipe run --stop-stage 6` with
the arguments of `run` below and train.stop_at=200, in the folder /tmp/format_1. Never make those files again."""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from asr_recipe import Recognizer
from asr_recipe.cli import main
from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.manifests.prepare import prepare_corpus
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.files import read_json

STORED, MADE_IN = Path(__file__).parent / "format_1", "/tmp/format_1"
SETS = ("train", "dev", "test")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


def run(folder, *more):
    settings = ["recipe=custom", "model=micro", "vocab.size=14", "augment.speeds=[1.0,1.1]", "train.max_steps=204"]
    paths = [f"work_dir={folder}/work", *(f"corpus.{name}={folder}/{name}.tsv" for name in SETS)]
    return main(["run", "--config-dir", str(folder / "conf"), *settings, *paths, *more])


def stored_corpus(folder):
    return PreparedCorpus.load(next(folder.glob("work/data/corpus-*")))


@pytest.mark.parametrize("method", ["greedy", "ctc_greedy"])
def test_the_model_folder_gives_the_same_words_and_confidences(method):
    audio = [STORED / f"{name}.flac" for name in ("test0", "test1", "dev0")]
    results = Recognizer.load(STORED / "work/exp/model", "cpu").transcribe(audio, method=method)
    for result, expected in zip(results, read_json(STORED / "transcribed.json")[method], strict=True):
        texts, _, confidences = zip(*expected["words"])
        assert (list(result.token_ids), [word.text for word in result.words]) == (expected["token_ids"], list(texts))
        assert [word.confidence for word in result.words] == pytest.approx(confidences, abs=1e-3)


def test_the_model_folder_gives_the_same_scores(copy):
    shutil.rmtree(copy / "work/exp/checkpoints")
    (copy / "work/exp/results.json").unlink()
    assert run(copy, "--stage", "6", "--stop-stage", "6", "train.device=cpu") == 0
    results = read_json(copy / "work/exp/results.json")
    for name, methods in read_json(STORED / "work/exp/results.json").items():
        for method, figures in methods.items():
            assert {key: results[name][method][key] for key in figures} == figures


@pytest.mark.parametrize("prepared", ["again", "as stored"])
def test_the_checkpoint_resumes(copy, prepared, monkeypatch, capsys):
    if prepared == "as stored":  # manifests hold absolute paths, so stage 1 itself never takes moved ones
        monkeypatch.setattr("asr_recipe.stages.prepare_corpus", lambda *_: stored_corpus(copy))
    assert run(copy, "--stop-stage", "4") == 0
    log = capsys.readouterr().err
    assert "resumed from step 200" in log
    assert ("Features already done" in log) == (prepared == "as stored")
    assert len(list(copy.glob("work/data/vocabulary-*"))) == 1
    before, after = (load_file(copy / f"work/exp/checkpoints/step-{step}/model.safetensors") for step in (200, 204))
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before])
    assert 0 < moved.norm() < 0.05 * torch.cat([value.flatten() for value in before.values()]).norm()


def test_stage_1_writes_the_same_manifests_and_keys_them_alike(copy):
    """Stored features are found by their manifest's digest, so it must go on being made in the same way."""
    old = stored_corpus(STORED)
    new = prepare_corpus(CorpusConfig(**{name: str(copy / f"{name}.tsv") for name in SETS}), copy / "work", None)
    assert (new.training_key, new.sample_rate) == (old.training_key, 8000)
    checks = map(json.loads, filter(None, (STORED / "work/data/checks/audio.jsonl").read_text().splitlines()))
    audio_digests = {Path(path).stem: digest.encode() for path, *_, digest in checks}
    for file in (f"{name}.jsonl.gz" for name in SETS):
        then, now = (gzip.decompress((corpus.folder / file).read_bytes()) for corpus in (old, new))
        assert now.replace(json.dumps(str(copy))[1:-1].encode(), MADE_IN.encode()) == then
        for corpus, lines in (old, then), (new, now):
            hashed = b"".join(audio_digests[json.loads(line)["id"]] + line for line in lines.splitlines(keepends=True))
            assert corpus.digests[corpus.folder / file] == hashlib.sha256(hashed).hexdigest()
