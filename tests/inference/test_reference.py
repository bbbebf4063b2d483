import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from asr_recipe.features import PADDING
from asr_recipe.search.ngram import train_ngram

MODES = [
    ("noncausal", "full", {}),
    ("causal", "chunk16_left64_pad30", {"chunk_size": 16, "left_context": 64}),
]


@pytest.mark.parametrize(("model", "mode", "options"), MODES)
def test_a_padded_batch_gives_icefalls_results_for_lone_utterances(
    synthetic, utterances, decoding, model, mode, options
):
    features = [features for _, features in utterances.values()]
    batch = pad_sequence(features, batch_first=True, padding_value=7.0), torch.tensor(list(map(len, features)))
    expected = [decoding[model][name][mode] for name in utterances]

    def decode(method, **more):
        return synthetic[model].transcribe_features(*batch, method, **options, **more)

    greedy = decode(None)
    assert [result.token_ids for result in greedy] == [case["greedy"] for case in expected]
    assert [result.token_frames for result in greedy] == [case["greedy_frames"] for case in expected]
    assert [result.token_ids for result in decode("ctc_greedy")] == [case["ctc_greedy"] for case in expected]
    three = decode("greedy", max_symbols_per_frame=3)
    assert [result.token_ids for result in three] == [case["greedy_max3"] for case in expected]


def test_full_context_for_a_causal_model(synthetic, utterances):
    """The reference has no padded full-context case, so this one is the model's own pass."""
    recognizer, features = synthetic["causal"], utterances["utt5"][1][None]
    padded = F.pad(features, (0, 0, 0, 30), value=PADDING)
    frames, _ = recognizer.model.encode(padded, torch.tensor([padded.shape[1]]))
    expected = recognizer.model.ctc_log_probs(frames)[0].argmax(-1).unique_consecutive()
    [result] = recognizer.transcribe_features(features, [features.shape[1]], "ctc_greedy", chunk_size=-1)
    assert result.token_ids == expected[expected > 0].tolist()


@pytest.mark.parametrize(("size", "left"), [(16, 64), (32, 128)])
def test_streams_give_icefalls_streaming_results(synthetic, utterances, decoding, size, left):
    recognizer = synthetic["causal"]
    settings = {"greedy": {}, "greedy_max3": {"max_symbols_per_frame": 3}, "ctc_greedy": {"method": "ctc_greedy"}}
    streams = {
        (name, kind): recognizer.stream(size, left, **settings[kind]) for name in utterances for kind in settings
    }
    for (name, _), stream in streams.items():
        stream.feed(utterances[name][0])
        stream.close()
    for (name, kind), result in zip(streams, recognizer.advance(streams.values())):
        expected = decoding["causal"][name][f"stream_chunk{size}_left{left}"]
        assert result.token_ids == expected[kind]
        if kind == "greedy":
            assert result.token_frames == expected["greedy_frames"]


@pytest.mark.parametrize("name", ["xs", "xs_causal"])
def test_trained_models_reproduce_icefall_and_beam_search_is_no_worse(trained, dev, test_data, wer, name):
    expected = json.loads((test_data / "models" / name / "expected.json").read_text())
    clips, texts = zip(*dev.values())
    for method in "greedy", "ctc_greedy":
        results = trained[name].transcribe(clips, method)
        differing = [i for i, r in zip(dev, results) if r.text.split() != expected["hypotheses"][i][method].split()]
        assert len(differing) <= 1
    assert wer(texts, trained[name].transcribe(clips, "beam")) <= expected["wer"]["beam4"] + 0.5
    assert wer(texts, trained[name].transcribe(clips, "ctc_beam")) < expected["wer"]["ctc_greedy"]


def test_a_language_model_and_hotwords_help_on_real_speech(trained, dev, test_data, wer, tmp_path):
    recognizer, (clips, texts) = trained["xs"], zip(*dev.values())
    training = [line.split("\t")[3] for line in (test_data / "corpora/libri7h/train.tsv").read_text().splitlines()[1:]]
    train_ngram(training, recognizer.tokenizer, 3, tmp_path / "lm.arpa")
    plain = recognizer.transcribe(clips, "beam")
    assert wer(texts, recognizer.transcribe(clips, lm=tmp_path / "lm.arpa")) < wer(texts, plain)

    unseen = {word for text in texts for word in text.split() if len(word) >= 5} - set(" ".join(training).split())
    biased = recognizer.transcribe(clips, hotwords=sorted(unseen))

    def found(results):
        return sum(len(unseen & set(text.split()) & set(r.text.split())) for text, r in zip(texts, results))

    assert found(biased) > found(plain) + len(unseen) / 10
    assert wer(texts, biased) < wer(texts, plain)
