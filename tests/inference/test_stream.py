import gc
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asr_recipe import Recognizer
from asr_recipe.errors import UserError
from asr_recipe.features import PADDING
from asr_recipe.model.folder import ModelFolder


def silence(seconds):
    return np.zeros(round(16000 * seconds), np.float32)


@pytest.mark.parametrize("method", ["greedy", "beam", "ctc_beam"])
def test_streaming_equals_the_masked_pass(synthetic, utterances, streamed, method):
    recognizer, (samples, features) = synthetic["causal"], utterances["utt5"]
    final = streamed(recognizer.stream(16, 64, method, pause=60), samples, [1, 0, 7001, 159])[-1]
    windows = -(-(len(features) + 43) // 32)
    padded = F.pad(features, (0, 0, 0, 32 * windows + 13 - len(features)), value=PADDING)[None]
    [masked] = recognizer.transcribe_features(padded, [padded.shape[1]], method, chunk_size=16, left_context=64)
    # The masked pass adds padding of its own, and a beam may still change its mind about the last chunk.
    count = sum(frame < 8 * windows - 8 for frame in masked.token_frames)
    assert count > 5
    assert final.token_ids[:count] == masked.token_ids[:count]
    assert final.token_frames[:count] == masked.token_frames[:count]


@pytest.mark.parametrize("length", [1400, 7079, 7080, 7319, 7320, 7321, 12345])
def test_a_streams_features_equal_the_offline_ones(synthetic, utterances, streamed, monkeypatch, length):
    recognizer, samples, windows = synthetic["causal"], utterances["utt6"][0][:length], []

    def record(features, *_):
        windows.append(features[0])
        return torch.zeros(1, 8, recognizer.model.encoder.dim), None

    monkeypatch.setattr(recognizer.model, "encode", record)
    streamed(recognizer.stream(), samples, [333])
    [expected], [count] = recognizer.fbank(torch.from_numpy(samples)[None], torch.tensor([length]))
    assert len(windows) == -(-(count + 43) // 32)
    expected = F.pad(expected, (0, 0, 0, 100), value=PADDING).unfold(0, 45, 32).transpose(1, 2)
    torch.testing.assert_close(torch.stack(windows), expected[: len(windows)], atol=1e-4, rtol=0)


def test_the_text_is_the_same_for_any_packets_and_any_company(trained, dev, streamed):
    recognizer, rng = trained["xs_causal"], random.Random(0)
    clips = sorted((samples for samples, _ in dev.values()), key=len)[4:10]
    settings = [
        {},
        {"method": "beam"},
        {"hotwords": ["THE MAN"]},
        {"hotwords": ["SHE", "WAIT"]},
        {"chunk_size": 32},
        {},
    ]
    alone = [streamed(recognizer.stream(**options), clip, [10**6])[-1] for clip, options in zip(clips, settings)]
    assert all(result.text for result in alone)
    assert alone[0].text == recognizer.transcribe(clips[:1])[0].text

    waiting, playing, finals = list(range(len(clips))), {}, {}
    while waiting or playing:
        if waiting and rng.random() < 0.5:
            joining = waiting.pop()
            playing[joining] = [recognizer.stream(**settings[joining]), 0]
        for i, entry in playing.items():
            stream, start = entry
            entry[1] += rng.choice([1, 160, 3000, 5120, 9000])
            stream.feed(clips[i][start : entry[1]])
            if entry[1] >= len(clips[i]):
                stream.close()
        for i, result in zip(list(playing), recognizer.advance(stream for stream, _ in playing.values())):
            if result.final:
                finals[i] = result
                del playing[i]
    assert [finals[i].token_ids for i in range(len(clips))] == [result.token_ids for result in alone]
    assert [finals[i].token_frames for i in range(len(clips))] == [result.token_frames for result in alone]


def test_s1_the_last_word_is_flushed_at_every_length(tones, streamed):
    recognizer, say = tones
    for lead in range(0, 5120, 160):
        samples = np.concatenate([np.zeros(lead, np.float32), say("A B C")])
        assert streamed(recognizer.stream(), samples)[-1].text == recognizer.transcribe([samples])[0].text == "A B C"


@pytest.mark.parametrize("method", ["greedy", "beam"])
@pytest.mark.parametrize(("seconds", "noise"), [(3, 0), (10, 0.003), (60, 0)])
def test_s2_a_long_pause_loses_nothing(tones, streamed, method, seconds, noise):
    recognizer, say = tones
    pause = noise * np.random.default_rng(0).standard_normal(16000 * seconds)
    samples = np.concatenate([say("A B"), pause, say("C A")])
    assert streamed(recognizer.stream(method=method), samples, [16000])[-1].text == "A B C A"
    assert recognizer.transcribe([samples], method)[0].text == "A B C A"


def test_s2_with_a_real_model(trained, dev, monkeypatch):
    """The first word after a pause is the one at risk, so these are only the starts of utterances."""
    recognizer, clips = trained["xs_causal"], [samples[: 3 * 5120] for samples, _ in dev.values()][:24]
    before = min((samples for samples, _ in dev.values()), key=len)[: 3 * 5120]
    pause = 0.003 * np.random.default_rng(0).standard_normal(10 * 5120)
    joined, start = [np.concatenate([before, pause, clip]) for clip in clips], (len(before) + len(pause)) // 640

    def first_tokens(results, start):
        return [next((token for token, t in zip(r.token_ids, r.token_frames) if t >= start), None) for r in results]

    alone, after = first_tokens(recognizer.transcribe(clips), 0), first_tokens(recognizer.transcribe(joined), start)
    streams = [recognizer.stream() for _ in range(3)]
    for stream, samples in zip(streams, joined):
        stream.feed(samples)
        stream.close()
    assert first_tokens(recognizer.advance(streams), start) == after[:3]
    monkeypatch.setattr("asr_recipe.search.restarts.RISE", 100)
    stale = first_tokens(recognizer.transcribe(joined), start)
    assert after.count(None) <= alone.count(None)
    right, right_if_stale = (sum(a == b for a, b in zip(tokens, alone)) for tokens in (after, stale))
    assert right >= 0.75 * len(clips) > 2 * right_if_stale


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_s3_segments_add_up_to_the_text_without_endpointing(tones, streamed, method):
    recognizer, say = tones
    samples = np.concatenate([say("A B"), silence(1), say("C A")])
    stream = recognizer.stream(method=method, endpointing=True)
    assert stream.accept(samples).text.startswith("A B")
    assert [segment.text for segment in stream.segments] == ["A B"]
    assert stream.finish().text == streamed(recognizer.stream(method=method), samples)[-1].text == "A B C A"
    assert [segment.text for segment in stream.segments] == ["A B", "C A"]
    assert stream.segments[1].words[0].start == pytest.approx(1.55, abs=0.1)


def test_s3_with_a_real_model(trained, dev):
    recognizer, clips = trained["xs_causal"], sorted((samples for samples, _ in dev.values()), key=len)[2:4]
    samples = np.concatenate([clips[0], silence(1), clips[1]])
    plain, split = recognizer.stream(method="beam"), recognizer.stream(method="beam", endpointing=True)
    for stream in plain, split:
        stream.feed(samples)
        stream.close()
    finals = recognizer.advance([plain, split])
    assert len(split.segments) >= 2
    assert not plain.segments
    assert [token for segment in split.segments for token in segment.token_ids] == finals[0].token_ids
    assert finals[1].text == finals[0].text
    times = [time for word in finals[0].words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert 0 <= times[0] < times[-1] <= len(samples) / 16000


def test_s4_silence_in_front_moves_every_time(tones, streamed):
    recognizer, say = tones
    early, late = say("A B 好"), np.concatenate([silence(2), say("A B 好")])
    for decode in (lambda x: recognizer.transcribe([x])[0], lambda x: streamed(recognizer.stream(), x)[-1]):
        before, after = decode(early).words, decode(late).words
        assert [word.text for word in after] == ["A", "B", "好"]
        assert after[-1].end <= len(late) / 16000
        for a, b in zip(before, after):
            assert (b.start, b.end, b.emitted) == pytest.approx((a.start + 2, a.end + 2, a.emitted + 2), abs=0.002)
            assert b.start < b.end
            assert 0.5 < b.confidence <= 1


@pytest.mark.parametrize("length", [0, 1, 800])
def test_s5_a_stream_without_a_frame_is_empty(synthetic, utterances, streamed, length):
    final = streamed(synthetic["causal"].stream(method="ctc_beam"), utterances["utt6"][0][:length])[-1]
    assert (final.text, final.token_ids, final.words, final.final) == ("", [], [], True)


def test_s6_a_character_in_bytes_is_never_shown_cut_and_a_hotword_finds_it(tones, streamed):
    recognizer, say = tones
    partials = streamed(recognizer.stream(), say("好你好你 A"), [800])
    assert {len(result.token_ids) for result in partials} <= {0, 1, 4, 5, 8, 9}
    assert all("好你好你A".startswith(result.text) for result in partials)

    unclear = say("好你好 A")
    unclear[3 * 3200 : 4 * 3200] *= 0.03  # the character's last byte
    assert streamed(recognizer.stream(method="beam"), unclear)[-1].text == "好好A"
    assert streamed(recognizer.stream(hotwords=["你好"]), unclear)[-1].text == "好你好A"


def test_s8_a_model_that_cannot_stream_and_a_swapped_tokenizer(synthetic, tmp_path):
    with pytest.raises(UserError, match=r"not causal.*model\.causal=true"):
        synthetic["noncausal"].stream()
    ModelFolder(synthetic["causal"].model, synthetic["causal"].tokenizer, 16000).save(tmp_path / "model")
    tokens = tmp_path / "model/tokens.txt"
    tokens.write_text(tokens.read_text().replace("▁", "▁x"))
    with pytest.raises(UserError, match="not the tokenizer that this model was trained with"):
        Recognizer.load(tmp_path / "model")


def test_a_finished_stream_keeps_its_result_and_refuses_audio(tones):
    recognizer, say = tones
    stream, buffer = recognizer.stream(endpointing=True), say("A")
    stream.accept(buffer)
    buffer[:] = 0  # as a sound card's driver would
    assert stream.finish().text == stream.finish().text == "A"
    assert len(stream.segments) == 1
    with pytest.raises(UserError, match="finished"):
        stream.accept(buffer)


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_a_partial_text_is_whole_but_spells_only_the_tokens_since_the_last_pause(tones, streamed, method, monkeypatch):
    recognizer, say = tones
    rng, tokenizer = random.Random(0), recognizer.tokenizer
    sentences = [" ".join(rng.choices("ABC好你", k=2)) for _ in range(12)]
    audio = np.concatenate([part for text in sentences for part in (say(text), silence(1.2))])
    partials = streamed(recognizer.stream(method=method), audio, [3000])[:-1]
    expected, continued, spelled = [tokenizer.decode(each.token_ids) for each in partials], tokenizer.continued, []
    monkeypatch.setattr(tokenizer, "continued", lambda text, ids: spelled.append(len(ids)) or continued(text, ids))
    assert [each.text for each in partials] == expected
    assert expected[-1] == tokenizer.policy.normalise(" ".join(sentences))
    assert max(spelled) <= 6


def test_a_long_stream_holds_only_its_text(tones):
    recognizer, say = tones
    stream, packet = recognizer.stream(method="beam"), np.concatenate([say("A B"), silence(1.2)])
    stream.accept(packet)

    def held():
        gc.collect()
        tensors = [*stream._encoder.states.tensors.values(), *stream._search_states.tensors.values()]
        return tracemalloc.get_traced_memory()[0] + sum(each.untyped_storage().nbytes() for each in tensors)

    tracemalloc.start()
    sizes = []
    for _ in range(2):
        for _ in range(15):
            stream.accept(packet)
        sizes.append(held())
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30 * 1000  # for 30 words; their audio is 1.5 MB
    assert stream.finish().text == " ".join(["A B"] * 31)


def test_no_word_is_made_up_after_a_closing_silence(trained, dev, streamed):
    recognizer = trained["xs_causal"]
    assert [streamed(recognizer.stream(), silence(seconds))[-1].text for seconds in (1, 2)] == ["", ""]
    for clip in sorted((samples for samples, _ in dev.values()), key=len)[:3]:
        samples = np.concatenate([clip, silence(2.2)])
        finals = [streamed(recognizer.stream(), samples, [size])[-1] for size in (999, len(samples))]
        assert finals[0].token_ids == finals[1].token_ids
        assert finals[0].words[-1].emitted < len(clip) / 16000 + 1.5
        other = np.resize(clip, len(samples) - 1000)  # longer only by its padding
        assert recognizer.transcribe([samples, other])[0].token_ids == finals[0].token_ids


def test_no_word_spans_a_long_gap(tones, streamed, monkeypatch):
    recognizer, say = tones
    sounds = {text: say(text) for text in "ABC"}
    monkeypatch.setattr(recognizer.tokenizer, "_spellings", [x.lstrip() for x in recognizer.tokenizer._spellings])
    samples = np.concatenate([sounds["A"], sounds["B"], silence(3), sounds["C"], silence(1)])
    results = streamed(recognizer.stream(), samples)
    for result in *results[-2:], *recognizer.transcribe([samples]):
        assert (result.text, [word.text for word in result.words]) == ("AB C", ["AB", "C"])
    assert [word.text for word in recognizer.align(samples, "A B C").words] == ["ABC"]  # as these tokens now spell
