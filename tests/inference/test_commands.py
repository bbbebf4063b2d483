import io
import json
import signal
import sys

import numpy as np
import pytest
import soundfile

from asr_recipe import Recognizer
from asr_recipe.audio import resample
from asr_recipe.cli import main
from asr_recipe.inference.stream import Stream
from asr_recipe.model.folder import ModelFolder


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def clips(tones, tmp_path, monkeypatch):
    """A folder of clips as the working directory, and the model that is always right under any name."""
    recognizer, say = tones
    monkeypatch.setattr(Recognizer, "load", lambda *_: recognizer)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in/deep").mkdir(parents=True)
    soundfile.write("in/one two.WAV", np.concatenate([say("A B"), np.zeros(24000), say("C 你")]), 16000)
    soundfile.write("in/deep/three.flac", say("C"), 16000)
    (tmp_path / "in/notes.txt").write_text("c")
    (tmp_path / "in/._three.flac").write_text("what macOS leaves")
    return say


@pytest.mark.parametrize("mode", [[], ["--streaming"]])
def test_text_for_one_file_for_a_folder_and_past_a_bad_file(cli, clips, mode):
    assert cli("transcribe", "m", "in/one two.WAV", *mode)[:2] == (0, "A B C你\n")
    assert cli("transcribe", "m", "in/deep", *mode)[:2] == (0, "in/deep/three.flac\tC\n")
    status, out, err = cli("transcribe", "m", "in/notes.txt", "gone.wav", "in", *mode)
    assert (status, out) == (1, "in/deep/three.flac\tC\nin/one two.WAV\tA B C你\n")
    assert "in/notes.txt: damaged" in err
    assert "gone.wav: No such file" in err


def test_jsonl_ctm_and_srt(cli, clips):
    soundfile.write("in/three.wav", clips("B"), 16000)
    records = [
        json.loads(line) for line in cli("transcribe", "m", "in", "--format", "jsonl", "--nbest", 2)[1].splitlines()
    ]
    assert [record["id"] for record in records] == ["in/deep/three.flac", "one two", "in/three.wav"]
    assert (records[1]["audio"], records[1]["text"]) == ("in/one two.WAV", "A B C你")
    assert list(records[1]["words"][0]) == ["text", "start", "end", "confidence", "emitted"]
    assert len(records[1]["alternatives"]) == 2

    ctm = cli("transcribe", "m", "in/one two.WAV", "--format", "ctm")[1].splitlines()
    assert [line.split()[:5] for line in ctm[:2]] == [
        ["one_two", "1", "0.160", "0.200", "A"],
        ["one_two", "1", "0.360", "0.240", "B"],
    ]
    assert cli("transcribe", "m", "in/one two.WAV", "--format", "srt")[1] == (
        "1\n00:00:00,160 --> 00:00:00,600\nA B\n\n2\n00:00:02,080 --> 00:00:02,700\nC你\n\n"
    )


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(1001)  # half a sample is left over


@pytest.mark.parametrize("rate", [16000, 48000])
def test_raw_pcm_streams_with_partial_results_and_segments(cli, clips, monkeypatch, rate):
    samples = resample(soundfile.read("in/one two.WAV")[0], 16000, rate)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle((samples * 32767).astype("<i2").tobytes())))
    status, out, err = cli("transcribe", "m", "-", "--streaming", "--endpointing", "--rate", rate)
    assert (status, out) == (0, "A B\nC你\n")
    assert err.startswith("partial: A\npartial: A B\n")


@pytest.mark.parametrize(("handler", "text"), [(signal.default_int_handler, "A B\n"), (signal.SIG_IGN, "A B C你\n")])
def test_ctrl_c_in_mid_packet_ends_the_input_and_keeps_the_text(cli, clips, monkeypatch, handler, text):
    pcm, accept = soundfile.read("in/one two.WAV", dtype="int16")[0].tobytes(), Stream.accept

    def interrupted(stream, samples):
        if stream.open_segment.text == "A B":
            signal.raise_signal(signal.SIGINT)
        return accept(stream, samples)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(pcm)))
    monkeypatch.setattr(Stream, "accept", interrupted)
    before = signal.signal(signal.SIGINT, handler)  # a background job inherits SIG_IGN
    try:
        assert cli("transcribe", "m", "-", "--streaming")[:2] == (0, text)
    finally:
        assert signal.signal(signal.SIGINT, before) is handler


def test_a_folder_is_followed_through_links_and_what_is_left_out_is_named(cli, clips, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all/link").symlink_to("../in/deep")
    (tmp_path / "in/latest").symlink_to("deep")
    assert "latest" not in cli("transcribe", "m", "in")[1]
    (tmp_path / "all/memo.m4a").touch()
    status, out, err = cli("transcribe", "m", "all")
    assert (status, out) == (0, "all/link/three.flac\tC\n")
    assert "left out 1 file(s) such as all/memo.m4a" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "--format", "srt"], "takes one recording"),
        (["in", "--endpointing"], "needs --streaming"),
        (["in", "--nbest", "2"], "needs --format jsonl"),
        (["in", "--rate", "8000"], "is for - only"),
        (["in", "--method", "ctc_greedy", "--hotwords", "in/notes.txt"], "cannot use hotwords"),
        (["-"], "holds an audio file"),
    ],
)
def test_impossible_requests(cli, clips, monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"RIFF....WAVE")))
    status, out, err = cli("transcribe", "m", *arguments)
    assert (status, out) == (1, "")
    assert message in err


def test_align_takes_words_or_a_file(cli, clips):
    by_words = cli("align", "m", "in/deep/three.flac", "c" + " " * 300)
    assert by_words[1].startswith("three 1 0.160 0.040 C ")
    assert cli("align", "m", "in/deep/three.flac", "in/notes.txt") == by_words
    for name in "my gone.txt", "gone.text", "data/text":
        assert f"{name}: No such file" in cli("align", "m", "in/deep/three.flac", name)[2]


def test_train_lm_then_transcribe_with_it(cli, synthetic, utterances, tmp_path):
    recognizer, text = synthetic["noncausal"], tmp_path / "text.txt"
    ModelFolder(recognizer.model, recognizer.tokenizer, 16000).save(model := tmp_path / "model")
    soundfile.write(audio := tmp_path / "a.wav", utterances["utt5"][0], 16000)
    text.write_text(2 * (recognizer.transcribe([audio])[0].text + "\n"))
    assert cli("train-lm", model, text, text)[0] == 1
    assert cli("train-lm", model, text, tmp_path / "lm.arpa", "--order", 2)[0] == 0
    status, out, _ = cli("transcribe", model, audio, "--lm", tmp_path / "lm.arpa", "--lm-weight", 1)
    assert (status, out) == (0, recognizer.transcribe([audio], lm=tmp_path / "lm.arpa", lm_weight=1)[0].text + "\n")
    assert out != cli("transcribe", model, audio, "--method", "beam")[1]
