import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from asr_recipe import Recognizer
from asr_recipe.audio import resample
from asr_recipe.cli import main
from asr_recipe.errors import UserError
from asr_recipe.export import onnx as exporter
from asr_recipe.export.onnx import export_onnx
from asr_recipe.export.onnx_check import OnnxFile
from asr_recipe.features import PADDING, length_mask
from asr_recipe.model.streaming import Chunking
from asr_recipe.text import byte_level
from tests.export.models import LETTERS, MARKS, make_responsive, preset, random_folder, small_config
from tests.export.sherpa import our_transcripts, sherpa_recognizer, sherpa_results, sherpa_transcripts


@pytest.fixture(scope="module")
def waveforms(reference):
    inputs = load_file(reference / "zipformer/inputs.safetensors")
    return [(inputs[f"utt{i}.waveform"] / 32768).numpy() for i in (2, 4, 5)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory, waveforms):
    """The tiny preset with normalisation: offline at 16 kHz, and streaming at 8 kHz."""
    results = {}
    for form, rate in ("offline", 16000), ("streaming", 8000):
        config = replace(preset("tiny"), causal=form == "streaming", ctc=True, normalise_features=True)
        folder, out = random_folder(config, sample_rate=rate), tmp_path_factory.mktemp(form)
        make_responsive(folder, resample(waveforms[-1], 16000, rate))
        export_onnx(folder, out)
        results[form] = folder, out
    return results


def assert_encoder_matches(file, model, lengths):
    """Against PyTorch in float64: in float32 its own rounding takes up most of the tolerance."""
    model = copy.deepcopy(model).double()
    for layer in (layer for stack in model.encoder.stacks for layer in stack.layers):
        layer.attention_weights.position_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    lengths = torch.tensor(lengths)
    features = 3 * torch.randn(len(lengths), lengths.max(), 80, generator=torch.Generator().manual_seed(1)) - 6
    features[~length_mask(lengths, features.shape[1])] = PADDING
    got, got_lengths = file(features, lengths)
    for row, length in enumerate(lengths):
        frames, [count] = model.encode(features[row : row + 1, :length].double(), length[None])
        assert got_lengths[row] == count
        expected = model.joiner.encoder_proj(frames)[0, :count]
        torch.testing.assert_close(got[row, :count].double(), expected, atol=1e-4, rtol=0)


def test_e1_the_start_context_gives_the_same_first_logits(exported):
    folder, out = exported["offline"]
    model, frame = folder.model, torch.randn(1, 96)
    # Training puts a vector of zeros before the blank's embedding.
    embedded = torch.stack([torch.zeros(96), model.predictor.embedding.weight[0]], dim=1)
    expected = model.joiner(frame, model.joiner.predictor_proj(model.predictor.conv(embedded[None])[..., 0].relu()))
    decoder, joiner = OnnxFile(out / "decoder.onnx"), OnnxFile(out / "joiner.onnx")
    torch.testing.assert_close(joiner(frame, *decoder(torch.tensor([[-1, 0]])))[0], expected)
    assert (joiner(frame, *decoder(torch.tensor([[0, 0]])))[0] - expected).abs().max() > 0.01


@pytest.mark.parametrize("method", ["greedy", "ctc_greedy"])
@pytest.mark.parametrize("form", ["offline", "streaming"])
def test_e2_sherpa_gives_our_text_at_16_and_8_khz(exported, waveforms, form, method):
    folder, out = exported[form]
    audio = [resample(samples, 16000, folder.sample_rate) for samples in waveforms]
    ours = our_transcripts(Recognizer(folder), audio, method=method)
    assert len(set(ours[-1])) > 3
    assert sherpa_transcripts(out, audio, folder.sample_rate, method=method) == ours


def test_e3_lengths_far_from_the_example(exported):
    folder, out = exported["offline"]
    file = OnnxFile(out / "encoder.onnx")
    for seconds in 1, 21, 41, 120:
        assert_encoder_matches(file, folder.model, [100 * seconds])


def test_e4_consecutive_lengths_alone_and_in_threes(exported):
    folder, out = exported["offline"]
    file = OnnxFile(out / "encoder.onnx")
    for length in [*range(1, 17), *range(120, 136)]:
        assert_encoder_matches(file, folder.model, [length])
        assert_encoder_matches(file, folder.model, [length, 2 * length + 1, length + 5])


@pytest.mark.parametrize("method", ["greedy", "ctc_greedy"])
def test_s5_a_clip_too_short_for_a_frame_is_empty_in_sherpa(exported, waveforms, method):
    assert sherpa_transcripts(exported["offline"][1], [waveforms[0][:800]], method=method) == [""]


@pytest.mark.parametrize(("name", "causal"), [("m", False), ("l", True)])  # s has the same stacks, but narrower
def test_the_larger_presets_export_when_narrowed(tmp_path, waveforms, name, causal):
    config = replace(preset(name), causal=causal, transducer=False, ctc=True)
    narrowed = {key: [size // 16 for size in getattr(config.encoder, key)] for key in ("dims", "feedforward_dims")}
    config.encoder = replace(config.encoder, layers=[1], **narrowed)
    folder = random_folder(config)
    make_responsive(folder, waveforms[-1])
    export_onnx(folder, tmp_path)
    assert {file.name for file in tmp_path.glob("*.onnx")} == {"ctc.onnx", "ctc.int8.onnx"}
    ours = our_transcripts(Recognizer(folder), waveforms[:1])
    assert ours != [""] and sherpa_transcripts(tmp_path, waveforms[:1], method="ctc_greedy") == ours


def reciting(pieces, script, causal=False):
    """A model that says the pieces of `script` once, whatever it hears."""
    folder = random_folder(small_config(causal=causal, context_size=1), pieces)
    predictor, joiner, ids = folder.model.predictor, folder.model.joiner, [0, *map(pieces.index, script)]
    joiner.encoder_proj.weight *= 0.01
    joiner.predictor_proj.weight.copy_(5 * torch.eye(16))
    for parameter in predictor.embedding.weight, joiner.output.weight, joiner.output.bias:
        parameter *= 0.01
    for step, (said, following) in enumerate(zip(ids, [*ids[1:], 0])):
        predictor.embedding.weight[said, step], joiner.output.weight[following, step] = 1, 10
    return folder


def run_readme(out, samples, rate, monkeypatch, capsys):
    """What each of its recipes prints."""
    monkeypatch.chdir(out)
    soundfile.write("audio.wav", samples, rate, "FLOAT")
    first, *others = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    for other in ["", *others]:
        exec(first.replace("samples, rate =", f"{other}samples, rate ="), {})
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("causal", [False, True])
def test_a_chinese_character_spelled_in_bytes(tmp_path, waveforms, monkeypatch, capsys, causal):
    pieces = [*MARKS, *(f"<0x{byte:02X}>" for byte in range(256)), "你", "好", "▁OK"]
    folder = reciting(pieces, ["你", *(f"<0x{byte:02X}>" for byte in "鑫".encode()), "好"], causal)
    export_onnx(folder, tmp_path)
    assert our_transcripts(Recognizer(folder), waveforms[:1]) == ["你鑫好"]
    (tmp_path / "hotwords.txt").write_text("你好 OK\n")
    assert run_readme(tmp_path, waveforms[0], 16000, monkeypatch, capsys) == ["你鑫好"] * 2


def test_sherpa_reads_byte_level_bpe_as_we_do(tmp_path, waveforms, monkeypatch, capsys):
    """Its decoder is the independent check of our table: these bytes lie on both sides of every gap in it."""
    said = byte_level.to_letters(bytes.fromhex("e59091 e69b9c e9a3a4 d8a8 d98a 41").decode())
    folder = reciting([*MARKS, "▁", *byte_level.LETTERS[33:]], said)
    export_onnx(folder, tmp_path)
    (tmp_path / "hotwords.txt").write_text("你好\n")
    (ours,) = our_transcripts(Recognizer(folder), waveforms[-1:])
    assert byte_level.to_letters(ours) == said
    assert run_readme(tmp_path, waveforms[-1], 16000, monkeypatch, capsys) == [ours] * 2


def test_letters_that_sherpa_could_take_for_byte_level_bpe(tmp_path, waveforms):
    export_onnx(reciting([*LETTERS, "Ə", "Ş"], "ŞƏN"), tmp_path)
    assert sherpa_transcripts(tmp_path, waveforms[:1]) == ["ŞƏN"]


def test_the_readme_runs_with_its_sample_rate(exported, waveforms, tmp_path, monkeypatch, capsys):
    folder, out = exported["streaming"]
    for file in out.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "hotwords.txt").write_text("A CAB\n")
    audio = resample(waveforms[1], 16000, 8000)
    greedy, with_hotwords, ctc = (line.split() for line in run_readme(tmp_path, audio, 8000, monkeypatch, capsys))
    assert greedy == our_transcripts(Recognizer(folder), [audio])[0].split()
    assert with_hotwords and ctc


def test_the_command_takes_a_chunk_size_and_prints_only_its_own_lines(tmp_path, waveforms, capfd, monkeypatch):
    folder = random_folder(small_config(causal=True))
    make_responsive(folder, waveforms[-1])
    folder.save(tmp_path / "model")
    monkeypatch.setattr("asr_recipe.cli._start_logging", lambda timed: None)
    arguments = ["export", str(tmp_path / "model"), str(tmp_path / "onnx"), "--chunk-size", "8"]
    assert main([*arguments, "--left-context", "24"]) == 0
    assert capfd.readouterr() == ("", "")
    stream = Recognizer(folder).stream(chunk_size=8, left_context=24)
    [result] = sherpa_results(sherpa_recognizer(tmp_path / "onnx"), waveforms[1:2])
    ours = stream.accept(np.pad(waveforms[1], (0, 12000))).token_ids
    assert [token.replace(" ", "▁") for token in result.tokens] == [LETTERS[i] for i in ours]
    assert main([*arguments, "--left-context", "20"]) == 1
    assert "left context 20 must be a positive multiple of chunk size 8" in capfd.readouterr().err


def test_impossible_streaming_is_refused(tmp_path):
    with pytest.raises(UserError, match="not causal"):
        export_onnx(random_folder(small_config()), tmp_path / "onnx", Chunking(16, 128))
    wide = small_config(causal=True, encoder={"front_end_channels": [2, 4, 130]})
    with pytest.raises(UserError, match="front end of 130 channels"):
        export_onnx(random_folder(wide), tmp_path / "onnx")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced_and_only_by_a_checked_one(tmp_path, monkeypatch):
    folder, out = random_folder(small_config(transducer=False, ctc=True)), tmp_path / "onnx"
    export_onnx(folder, out)
    (out / "joiner.onnx").write_text("of an earlier model")
    export_onnx(folder, out)
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    assert before.keys() == {"ctc.onnx", "ctc.int8.onnx", "tokens.txt", "bpe.vocab", "README.md"}

    def spoil(graph):
        next(node for node in graph.node if node.op_type == "Tanh").op_type = "Sigmoid"

    monkeypatch.setattr(exporter, "expand_softplus", spoil)
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_onnx(folder, out)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    assert list(tmp_path.iterdir()) == [out]

    for name in "hotwords.txt", "README.md":
        (out / name).write_text("the user's")
        with pytest.raises(UserError, match="holds other files"):
            export_onnx(folder, out)
        assert (out / name).read_text() == "the user's"
        (out / name).unlink()
