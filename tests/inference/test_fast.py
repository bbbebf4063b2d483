import copy
import random

import numpy as np
import pytest
import torch

from asr_recipe import Recognizer
from asr_recipe.errors import UserError
from asr_recipe.export.icefall import import_icefall
from asr_recipe.graphs import Graphed
from asr_recipe.inference import engine
from asr_recipe.model.folder import ModelFolder
from asr_recipe.search.base import rounded_up
from asr_recipe.search.ngram import train_ngram


def twin(recognizer, device, fast=False):
    return Recognizer(ModelFolder(copy.deepcopy(recognizer.model), recognizer.tokenizer, 16000), device, fast)


@pytest.fixture
def both(graph_device, monkeypatch):
    """Makes a plain recognizer and one with graphs. Its encoder stays in float32, so that the two agree exactly."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def make(recognizer, dtype=torch.float32):
        monkeypatch.setattr("asr_recipe.recognizer.fast_engine", lambda *_: engine.Engine(True, dtype))
        return twin(recognizer, graph_device), twin(recognizer, graph_device, fast=True)

    return make


@pytest.fixture(scope="module")
def biases(synthetic, utterances, tmp_path_factory):
    """Hotwords and a language model, from what the model nearly says."""
    recognizer, lm = synthetic["causal"], tmp_path_factory.mktemp("lm") / "lm.arpa"
    [result] = recognizer.transcribe([utterances["utt5"][0]], nbest=8)
    texts = [each.text for each in result.alternatives]
    train_ngram(texts, recognizer.tokenizer, 2, lm)
    return {"hotwords": texts[-1].split(), "lm": lm}


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert (result.token_ids, result.token_frames) == (other.token_ids, other.token_frames)
        assert result.score == pytest.approx(other.score, abs=1e-2)
    assert any(result.token_ids for result in results)


@pytest.mark.parametrize("method", ["greedy", "ctc_greedy", "beam", "ctc_beam"])
def test_graphs_give_the_plain_results_and_outlive_the_call(both, synthetic, utterances, biases, method):
    plain, fast = both(synthetic["causal"])
    options = biases if "beam" in method else {"max_symbols_per_frame": 1 + (method == "greedy")}
    rng, samples = random.Random(0), utterances["utt5"][0]
    for count in 9, 2:
        clips = [samples[rng.randrange(999) : rng.randrange(22000)] for _ in range(count)] + [samples[:0]]
        assert_same(fast.transcribe(clips, method, **options), plain.transcribe(clips, method, **options))
    [search] = [part for part in fast._engine._recent if isinstance(getattr(part, "graphs", None), Graphed)]
    assert search.graphs._graphs


def test_streams_that_join_and_leave_give_the_plain_results(both, synthetic, utterances, biases):
    settings = (
        [{}] * 7 + [{"method": "beam", "pause": 0.05}] * 2 + [biases, biases | {"hotwords": biases["hotwords"][:1]}]
    )
    samples, finals = utterances["utt5"][0], []
    for recognizer in both(synthetic["causal"]):
        streams = [recognizer.stream(16, 64, **options) for options in settings]
        for turn in range(4):
            for i, stream in enumerate(streams[: 11 if turn else 4]):  # the tables grow under a recorded graph
                stream.feed(samples[99 * i + 13000 * turn :][: 13000 - 3000 * (i % 3)])
            recognizer.advance(streams)
        for stream in streams:
            stream.close()
        finals.append(recognizer.advance(streams))
    assert_same(*finals)


def test_a_bfloat16_stream_equals_a_plain_one_under_autocast(both, synthetic, utterances, graph_device):
    plain, fast = both(synthetic["causal"], torch.bfloat16)
    samples = utterances["utt5"][0][:20000]

    def heard(recognizer):
        streams = [recognizer.stream(16, 64) for _ in range(8)]  # a size that is not padded
        for stream in streams:
            stream.feed(samples)
        return recognizer.advance(streams)

    with torch.autocast(graph_device.type, torch.bfloat16):
        expected = heard(plain)
    assert_same(heard(fast), expected)


def test_what_is_kept_is_bounded(both, synthetic):
    assert len({rounded_up(size) for size in range(1, 4097)}) == 19
    assert all(size <= rounded_up(size) <= max(8, 1.5 * size) for size in range(1, 4097))
    _, fast = both(synthetic["causal"])
    for penalty in range(2 * engine.KEPT):
        fast.transcribe([], blank_penalty=penalty)
    assert len(fast._engine._parts) <= engine.KEPT + 1


@pytest.mark.parametrize("method", ["greedy", "beam", "ctc_beam"])
def test_a_searchs_step_compiles_whole(synthetic, biases, method):
    stream = synthetic["causal"].stream(method=method, **biases if "beam" in method else {})
    search, graphs = stream._decoder.search, []
    frame = search.scorer.project(torch.randn(3, synthetic["causal"].model.encoder.dim))
    arguments = search.start(3), frame, torch.tensor([True, False, False])
    compiled = torch.compile(search._one_frame, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(*arguments), search._one_frame(*arguments))
    assert len(graphs) == 1


def test_the_fast_path_is_refused_without_a_gpu(synthetic):
    with pytest.raises(UserError, match=r"needs an NVIDIA GPU.*cpu is not one"):
        twin(synthetic["causal"], "cpu", fast=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["xs", "xs_causal"])
def test_the_whole_fast_path_scores_as_the_plain_one(test_data, dev, wer, name):
    folder, (clips, texts) = test_data / "models" / name, zip(*dev.values())
    source = Recognizer(import_icefall(folder / "pretrained.pt", folder / "bpe.model", folder / "config.json"))

    def rates(recognizer):
        results = [recognizer.transcribe(clips, method) for method in ("greedy", "beam")]
        if recognizer.model.config.causal:
            streams = [recognizer.stream() for _ in clips]
            for stream, clip in zip(streams, clips):
                stream.feed(clip)
                stream.close()
            results.append(recognizer.advance(streams))
        return np.array([wer(texts, each) for each in results])

    assert rates(twin(source, "cuda", fast=True)) == pytest.approx(rates(twin(source, "cuda")), abs=1.5)
