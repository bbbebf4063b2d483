import copy
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

from asr_recipe import Recognizer
from asr_recipe.audio import resample
from asr_recipe.errors import UserError
from asr_recipe.inference import decoder
from asr_recipe.inference.pauses import split_at_pauses
from asr_recipe.model.folder import ModelFolder
from asr_recipe.search import alignment

METHODS = ["greedy", "beam", "ctc_greedy", "ctc_beam"]


def noise(seconds, level=0.0):
    return level * np.random.default_rng(0).standard_normal(round(16000 * seconds), np.float32)


def test_importing_the_package_and_its_commands_leaves_torch_alone():
    code = "import sys, asr_recipe.commands.transcribe; print('torch' in sys.modules, 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False False\n"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", ["noncausal", "causal"])
def test_s5_s7_a_result_does_not_depend_on_its_batch(synthetic, utterances, model, method):
    recognizer, long = synthetic[model], utterances["utt6"][0]
    clips = [long[:0], long[:1], long[:800], long[:16001], long]
    together = recognizer.transcribe(clips, method)
    for clip, result in zip(clips[:4], together):
        [alone] = recognizer.transcribe([clip], method)
        assert (alone.token_ids, alone.token_frames) == (result.token_ids, result.token_frames)
        assert bool(alone.token_ids) == (len(clip) > 800)


def test_results_keep_their_order_over_many_batches(tones, monkeypatch):
    recognizer, say = tones
    monkeypatch.setitem(decoder.SEARCH_SECONDS, "cpu", 3)
    texts = [" ".join(np.random.default_rng(i).choice(list("ABC"), 1 + i * 5 % 9)) for i in range(12)]
    assert [result.text for result in recognizer.transcribe(map(say, texts))] == texts
    assert recognizer.transcribe([]) == []


def test_a_live_model_is_left_as_it_is_and_its_new_weights_are_used(synthetic, utterances):
    model = copy.deepcopy(synthetic["noncausal"].model).train()
    recognizer, clip = Recognizer(ModelFolder(model, synthetic["noncausal"].tokenizer, 16000)), utterances["utt3"][0]
    before = copy.deepcopy(model.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        assert recognizer.transcribe([clip], "beam", blank_penalty=1.0)[0].token_ids
    assert model.training
    assert all(
        p.requires_grad and p.dtype == torch.float32 and torch.equal(p, before[n]) for n, p in model.named_parameters()
    )
    model.joiner.output.bias.data[0] = 100
    assert recognizer.transcribe([clip])[0].token_ids == []


def test_the_n_best_are_distinct_and_ranked_even_across_pieces(tones):
    recognizer, say = tones
    unclear = np.concatenate([say("A"), say("B", 0.04)])
    [short, long] = recognizer.transcribe([unclear, np.concatenate([unclear, noise(31), say("C")])], nbest=3)
    assert [each.text for each in short.alternatives][:2] == [short.text, "A"] == ["A B", "A"]
    assert [each.text for each in long.alternatives][:2] == [long.text, "A C"] == ["A B C", "A C"]
    assert len(long.alternatives) == 3
    scores = [each.score for each in long.alternatives]
    assert scores == sorted(set(scores), reverse=True)


def test_a_blank_penalty_brings_out_a_faint_word(tones):
    recognizer, say = tones
    faint = np.concatenate([say("A"), say("B", 0.02)])
    assert [recognizer.transcribe([faint], blank_penalty=penalty)[0].text for penalty in (0, 3)] == ["A", "A B"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beem": 4}, "unknown option beem"),
        ({"method": "viterbi"}, "method=viterbi is not one of"),
        ({"method": "greedy", "hotwords": ["A"]}, "cannot use hotwords"),
        ({"method": "beam", "max_symbols_per_frame": 2}, "is for greedy"),
        ({"beam": 0}, "beam=0 must be"),
        ({"blank_penalty": float("nan")}, "must be a number"),
        ({"lm_weight": 0.3}, "need an lm"),
        ({"lm": "missing.arpa"}, "missing.arpa: no such"),
        ({"chunk_size": 10}, "multiple of 8"),
    ],
)
def test_a_bad_option_is_refused_before_any_audio_is_read(synthetic, options, message):
    with pytest.raises(UserError, match=message):
        synthetic["causal"].transcribe_each(["missing.wav"], **options)


def test_a_missing_head_or_device_is_named(synthetic, monkeypatch):
    recognizer = synthetic["noncausal"]
    with pytest.raises(UserError, match="device=gpu cannot be used"):
        Recognizer(ModelFolder(recognizer.model, recognizer.tokenizer, 16000), "gpu")
    monkeypatch.setattr(recognizer.model.config, "ctc", False)
    with pytest.raises(UserError, match="needs a CTC head"):
        recognizer.transcribe([], "ctc_beam")
    with pytest.raises(UserError, match="no ctc head"):
        recognizer.align(noise(1), "A", head="ctc")


def test_arrays_are_understood_or_refused(tones):
    recognizer, say = tones
    clip = say("A B")
    forms = [
        clip.astype(np.float64),
        (clip * 32767).astype(np.int16),
        torch.from_numpy(clip),
        iter([clip[:99], clip[99:]]),
    ]
    assert [result.text for result in recognizer.transcribe(forms) + recognizer.transcribe(clip)] == ["A B"] * 5
    bad = {
        "one channel": np.stack([clip, clip]),
        r"\[-1, 1\], but": clip * 32767,
        "reach nan": clip * np.nan,
        "int32": clip.astype(np.int32),
    }
    for message, samples in bad.items():
        with pytest.raises(UserError, match=message):
            recognizer.transcribe([samples])


def test_any_rate_and_channel(tones, tmp_path):
    recognizer, say = tones
    sides = [np.concatenate(parts) for parts in ([say("A B"), noise(0.4)], [noise(0.4), say("C A")])]
    soundfile.write(path := tmp_path / "call.flac", np.stack([resample(x, 16000, 44100) for x in sides], 1), 44100)
    texts = [recognizer.transcribe([path], channel=channel)[0].text for channel in (None, 0, 1)]
    assert texts == ["A B C A", "A B", "C A"]
    with pytest.raises(UserError, match="no channel 2"):
        recognizer.transcribe([path], channel=2)


@pytest.mark.parametrize(("gap", "level"), [(0, 0), (0.3, 0), (2, 0), (2, 0.003), (45, 0.003)])
def test_a_long_recording_keeps_every_word_and_its_time(tones, gap, level):
    recognizer, say = tones
    sentence, repeats = "A B 好 C A C " * 5, 2 if gap > 30 else 8
    samples = np.tile(np.concatenate([say(sentence), noise(gap)]), repeats)
    [result] = recognizer.transcribe([samples + noise(len(samples) / 16000, level)])
    assert [word.text for word in result.words] == sentence.split() * repeats
    assert [word.start for word in result.words[::30]] == pytest.approx(0.16 + (6 + gap) * np.arange(repeats), abs=0.06)
    assert result.duration == pytest.approx(len(samples) / 16000)


def test_what_is_split_and_what_is_left_out(tones):
    def pieces(*parts):
        return [(p.start, len(p.samples)) for p in split_at_pauses(iter(parts), 16000, 0.04) if len(p.samples) > 640]

    say = tones[1]
    assert pieces(say("A"), noise(29.6), say("B")) == [(0, 480000)]
    hum = np.sin(np.arange(16000 * 70, dtype=np.float32) * np.float32(2 * np.pi * 50 / 16000)) ** 3 / 10
    assert pieces(noise(70)) == pieces(noise(70, 0.05)) == pieces(hum + noise(70, 0.001)) == []
    whisper = pieces(say("A B C " * 20), noise(2), say("A B C " * 5, loudness=0.001), noise(30))
    assert sum(length for _, length in whisper) >= 16000 * 14.8


def test_silence_gives_no_text_even_with_a_model_that_always_speaks(synthetic):
    results = synthetic["causal"].transcribe([noise(5), noise(40), noise(40, 0.01)], "ctc_greedy")
    assert [result.token_ids for result in results] == [[], [], []]


def test_a_long_file_is_never_held_whole(tones, monkeypatch):
    recognizer, say = tones
    monkeypatch.setitem(decoder.SEARCH_SECONDS, "cpu", 30)
    block = np.concatenate([say("A B C " * 15), noise(1)])
    tracemalloc.start()
    [result] = recognizer.transcribe([(block.copy() for _ in range(60))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(result.token_ids) == 45 * 60
    assert peak < 60 * block.nbytes / 2


def test_real_speech_joined_with_pauses_scores_as_its_parts(trained, dev, wer):
    clips, texts = zip(*dev.values())
    whole = np.concatenate([part for clip in clips for part in (clip, noise(1))])
    parts = wer(texts, trained["xs"].transcribe(clips))
    assert wer([" ".join(texts)], trained["xs"].transcribe([whole])) == pytest.approx(parts, abs=2)


@pytest.mark.parametrize("head", ["transducer", "ctc"])
def test_alignment_keeps_its_place_in_long_real_speech(trained, dev, monkeypatch, head):
    monkeypatch.setattr(alignment, "BAND", 64)
    clips, texts = zip(*list(dev.values())[:6])
    words = iter(trained["xs"].align(np.concatenate(clips), " ".join(texts), head).words)
    ends = np.cumsum([len(clip) / 16000 for clip in clips])
    assert ends[-1] > 30
    for text, start, end in zip(texts, [0, *ends], ends):
        assert all(start <= next(words).start < end for _ in text.split())


def test_alignment_of_a_long_recording(tones):
    recognizer, say = tones
    samples = np.tile(np.concatenate([say("A B 你 C " * 10), noise(1)]), 5)
    result = recognizer.align(samples, "a, b 你 c. " * 50)
    assert [word.text for word in result.words] == ["A", "B", "你", "C"] * 50
    assert [word.start for word in result.words[::40]] == pytest.approx(0.16 + 13 * np.arange(5), abs=0.06)
    with pytest.raises(UserError, match="does not fit"):
        recognizer.align(say("A"), "A B " * 20)


def test_both_heads_align_real_speech_alike(trained, dev):
    samples, text = dev["1089-134691-0005"]
    transducer, ctc = (trained["xs"].align(samples, text.lower(), head).words for head in ("transducer", "ctc"))
    assert [word.text for word in transducer] == [word.text for word in ctc] == text.split()
    assert np.median([abs(a.start - b.start) for a, b in zip(transducer, ctc)]) < 0.1
    with pytest.raises(UserError, match="cannot spell '1984'"):
        trained["xs"].align(samples, "in 1984")
