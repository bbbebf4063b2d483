from dataclasses import replace

import numpy as np
import pytest
import torch

from asr_recipe import Recognizer
from asr_recipe.inference import stream as streams
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.regulariser import INFERENCE
from asr_recipe.model.streaming import Chunking


@pytest.fixture(scope="module")
def recognizer(synthetic):
    """The reference's causal model, with an untrained attention decoder."""
    torch.manual_seed(0)
    source = synthetic["causal"]
    sizes = {f"attention_{name}": 8 for name in ("dim", "head_dim", "feedforward_dim")}
    model = AsrModel(replace(source.model.config, attention_decoder=True, attention_layers=1, **sizes))
    model.load_state_dict(source.model.state_dict(), strict=False)
    return Recognizer(ModelFolder(model, source.tokenizer, 16000))


def ctc_score(model, frames, count, ids):
    log_probs = model.ctc_log_probs(frames).transpose(0, 1)
    return -float(
        torch.nn.functional.ctc_loss(log_probs, torch.tensor([ids]), count, torch.tensor([len(ids)]), reduction="sum")
    )


@torch.no_grad()
def test_the_n_best_list_is_ranked_by_both_passes(recognizer, utterances):
    samples, features = utterances["utt4"]
    arguments, model = (features[None], torch.tensor([len(features)])), recognizer.model
    [first] = recognizer.transcribe_features(*arguments, "beam", nbest=4)
    [second] = recognizer.transcribe_features(*arguments, "rescore", nbest=4, rescore_weight=3)
    padded = torch.nn.functional.pad(arguments[0], (0, 0, 0, 30), value=np.log(1e-10))
    frames, _ = model.encode(padded, arguments[1] + 30, Chunking(16, 128))
    expected = {}
    for result in first.alternatives:
        ids, count = result.token_ids, model.encoder.output_frames(arguments[1])
        logits = model.attention_decoder(frames, count, torch.tensor([ids]), torch.tensor([len(ids)]), INFERENCE)
        attention = float(logits[0].log_softmax(1)[range(len(ids) + 1), [*ids, 1]].sum())
        expected[tuple(ids)] = result.score + 3 * (attention + ctc_score(model, frames, count, ids))
    assert {tuple(each.token_ids): each.score for each in second.alternatives} == pytest.approx(expected, abs=1e-2)
    assert tuple(second.token_ids) == max(expected, key=expected.get) != tuple(first.token_ids)
    results = recognizer.transcribe([samples[:0], samples, np.zeros(8000, np.float32)], "rescore")
    assert [bool(result.text) for result in results] == [False, True, False]


def finished(recognizer, samples, method, **options):
    stream = recognizer.stream(method=method, nbest=4, **{"pause": 100} | options)
    stream.accept(samples)
    return stream.finish(), stream.segments


def test_a_stream_ends_with_the_second_pass(recognizer, utterances):
    samples, _ = utterances["utt4"]
    (first, _), (second, _) = (finished(recognizer, samples, method) for method in ("beam", "rescore"))
    before = {tuple(each.token_ids): each.score for each in first.alternatives}
    _, features = utterances["utt4"]
    with torch.no_grad():
        padded = torch.nn.functional.pad(features[None], (0, 0, 0, 30), value=np.log(1e-10))
        frames, _ = recognizer.model.encode(padded, torch.tensor([len(features) + 30]), Chunking(16, 128))
        count = recognizer.model.encoder.output_frames(torch.tensor([len(features)]))
        for each in second.alternatives:
            tokens = torch.tensor([each.token_ids]), torch.tensor([len(each.token_ids)])
            added = float(recognizer.model.attention_decoder.log_likelihood(frames, count, *tokens))
            added += ctc_score(recognizer.model, frames, count, each.token_ids)
            assert each.score == pytest.approx(before[tuple(each.token_ids)] + 0.5 * added, abs=1e-2)
    assert finished(recognizer, samples[:0], "rescore")[0].text == ""


def test_each_segment_is_rescored_unless_its_frames_are_gone(recognizer, utterances, monkeypatch):
    samples, _ = utterances["utt5"]
    result, segments = finished(recognizer, samples, "rescore", endpointing=True, pause=0.05)
    assert len(segments) > 1 and [token for each in segments for token in each.token_ids] == result.token_ids
    assert segments[0].score < finished(recognizer, samples, "beam", endpointing=True, pause=0.05)[1][0].score - 1
    monkeypatch.setattr(streams, "RESCORED_FRAMES", 20)
    assert finished(recognizer, samples, "rescore")[0].score == finished(recognizer, samples, "beam")[0].score
