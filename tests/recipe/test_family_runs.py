"""Each family through every stage and command."""

import json

from asr_recipe.cli import main
from benchmarks import families

SHORT = "--stop-stage", "7", "train.max_steps=2", "average.fraction=0.5", "decode.methods=null"
TDT = "model.durations=[0,1,2,3,4]"
DECODER = "loss.attention_weight=0.5", "model.attention_layers=1", "model.attention_dim=8", "model.attention_head_dim=2"


def trained(experiment, *settings):
    run = experiment()
    assert run.run(*SHORT, *settings) == 0
    methods = list(json.loads((run.folder / "results.json").read_text())["test"])
    return run.folder, methods, {file.name for file in run.folder.glob("onnx/*.onnx")}


def command(name, *arguments):
    return main([name, *map(str, arguments)])


def test_ctc_alone_with_cr_ctc_and_the_attention_decoder(experiment, tones, capsys):
    settings = "model.transducer=false", "loss.consistency_weight=0.2", "model.causal=true", "decode.chunks=[[16,32]]"
    exp, methods, exported = trained(experiment, *settings, *DECODER)
    assert (methods, exported) == (["greedy", "beam", "rescore"], {"ctc.onnx", "ctc.int8.onnx"})
    assert '"train/consistency"' in (exp / "metrics.jsonl").read_text()
    for method in "greedy", "beam", "ctc_beam", "rescore":
        for more in [], ["--streaming"]:
            assert command("transcribe", exp / "model", tones / "test0.wav", "--method", method, *more) == 0
    assert command("align", exp / "model", tones / "test0.wav", "LOW") == 0
    capsys.readouterr()
    families.main([str(exp), "--audio", str(tones / "test0.wav"), "--repeats", "1"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("| exp | CTC + attention | `rescore` |")


def test_tdt_alone_says_what_it_cannot_do(experiment, tones, capsys):
    exp, methods, exported = trained(experiment, TDT, "loss.ctc_weight=0", "model.causal=true")
    assert (methods, exported) == (["greedy", "greedy_chunk32_left256"], set())
    assert "Skipped: sherpa-onnx cannot run" in capsys.readouterr().err
    model, audio = exp / "model", tones / "test0.wav"
    assert command("transcribe", model, audio, "--streaming") == 0
    refusals = {
        ("transcribe", model, audio, "--method", "beam"): "cannot skip frames",
        ("transcribe", model, audio, "--method", "rescore"): "needs an attention decoder",
        ("align", model, audio, "LOW"): "only with a CTC head",
        ("export", model, exp / "out"): "sherpa-onnx cannot run",
        ("export-icefall", model, exp / "out"): "does not predict durations",
    }
    for arguments, reason in refusals.items():
        assert command(*arguments) != 0
        assert reason in capsys.readouterr().err and not (exp / "out").exists()


def test_tdt_falls_back_on_its_ctc_head(experiment, tones, capsys):
    exp, methods, exported = trained(experiment, TDT, *DECODER)
    assert (methods, exported) == (["greedy", "ctc_greedy", "rescore"], {"ctc.onnx", "ctc.int8.onnx"})
    log = capsys.readouterr().err
    assert "Only the CTC head is exported" in log and "attention decoder is left out" in log
    assert command("align", exp / "model", tones / "test0.wav", "LOW") == 0
