"""The demos from start to end, as a user runs them, and their models in the real sherpa-onnx."""

import json

import pytest

from asr_recipe import Recognizer
from asr_recipe.audio import read_audio
from asr_recipe.cli import main
from tests.export.sherpa import our_transcripts, sherpa_transcripts


@pytest.mark.demo
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("recipe", "test_set", "rate", "audio"),
    [("demo", "test-clean", "wer", "test-clean/**/*.flac"), ("demo_zh", "test", "cer", "wav/test/**/*.wav")],
)
def test_a_demo_learns_and_sherpa_onnx_agrees(tmp_path, recipe, test_set, rate, audio, causal):
    assert main(["run", f"recipe={recipe}", f"model.causal={causal}", f"work_dir={tmp_path}"]) == 0
    assert json.loads((tmp_path / "exp/results.json").read_text())[test_set]["greedy"][rate] <= 10

    waveforms = [read_audio(file, 16000) for file in sorted(tmp_path.glob(f"corpora/**/{audio}"))[::3]]
    assert len(waveforms) > 30
    recognizer, onnx = Recognizer.load(tmp_path / "exp/model"), tmp_path / "exp/onnx"
    for method in "greedy", "ctc_greedy":
        ours = our_transcripts(recognizer, waveforms, method=method)
        assert sherpa_transcripts(onnx, waveforms, method=method) == ours

    hotwords = tmp_path / "hotwords.txt"
    hotwords.write_text(f"{ours[0]}\n", encoding="utf-8")
    with_hotwords = our_transcripts(recognizer, waveforms[:5], hotwords=hotwords)
    assert sherpa_transcripts(onnx, waveforms[:5], hotwords=hotwords) == with_hotwords
