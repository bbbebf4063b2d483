"""Models that icefall trained, through import, export and the real sherpa-onnx."""

import csv
import json

import pytest

from asr_recipe import Recognizer
from asr_recipe.audio import read_audio
from asr_recipe.evaluate.scoring import score
from asr_recipe.export.icefall import import_icefall
from asr_recipe.export.onnx import export_onnx
from tests.export.sherpa import our_transcripts, sherpa_transcripts


@pytest.fixture(scope="module")
def dev(test_data):
    """Ids to texts, and ids to samples."""
    corpus = test_data / "corpora/libri7h"
    with (corpus / "dev.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    audio = {row["id"]: read_audio(corpus / row["audio"], 16000) for row in rows}
    return {row["id"]: row["text"] for row in rows}, audio


@pytest.fixture(scope="module", params=["xs", "xs_causal"])
def real(request, test_data, tmp_path_factory):
    source, out = test_data / "models" / request.param, tmp_path_factory.mktemp(request.param)
    folder = import_icefall(source / "pretrained.pt", source / "bpe.model")
    export_onnx(folder, out)
    return Recognizer(folder), out, json.loads((source / "expected.json").read_text())


@pytest.mark.parametrize("method", ["greedy", "ctc_greedy"])
def test_sherpa_gives_our_transcripts(real, dev, method):
    recognizer, out, _ = real
    audio = list(dev[1].values())[:3]
    ours = our_transcripts(recognizer, audio, method=method)
    assert all(ours) and sherpa_transcripts(out, audio, method=method) == ours


def test_hotwords_correct_the_same_word(real, dev, tmp_path):
    recognizer, out, _ = real
    (tmp_path / "hotwords.txt").write_text("WAIT NO LONGER :2.5\n")
    audio, text = [dev[1]["1089-134691-0000"]], dev[0]["1089-134691-0000"]
    assert our_transcripts(recognizer, audio, method="beam") != [text]
    assert our_transcripts(recognizer, audio, hotwords=tmp_path / "hotwords.txt") == [text]
    assert sherpa_transcripts(out, audio, hotwords=tmp_path / "hotwords.txt") == [text]


def test_int8_is_within_one_wer_of_float32(real, dev):
    recognizer, out, expected = real
    texts, audio = dev
    hypotheses = dict(zip(audio, sherpa_transcripts(out, audio.values(), int8=True)))
    assert abs(score(texts, hypotheses, recognizer.tokenizer.policy).wer - expected["wer"]["greedy"]) <= 1
