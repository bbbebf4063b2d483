import itertools
import math
import random
from collections import defaultdict

import pytest
import torch

from asr_recipe.search import alignment
from asr_recipe.search.alignment import CtcAlignment, TransducerAlignment
from asr_recipe.search.automaton import union
from asr_recipe.search.beam import CtcBeam, TransducerBeam
from asr_recipe.search.greedy import CtcGreedy, TransducerGreedy
from asr_recipe.search.hotwords import hotword_automaton
from asr_recipe.search.hypothesis import EMPTY, emissions
from asr_recipe.search.scorers import CtcScorer, TransducerScorer

CPU = torch.device("cpu")
HEADS = [("transducer", 1), ("transducer", 2), ("transducer", 3), ("ctc", 2)]


def joiner_log_probs(model, frame, tokens):
    """Through the model's own modules, not the searches' tables."""
    predicted = model.predictor(model.predictor.with_start(torch.tensor([tokens], dtype=torch.int64)))[0, -1]
    return model.joiner(model.joiner.encoder_proj(frame), model.joiner.predictor_proj(predicted)).log_softmax(-1)


def every_path(model, head, frames):
    """(tokens, their frames, log-probability) for each way to pick a symbol at every frame."""
    paths = [((), (), 0.0, 0)]
    for t, frame in enumerate(frames):
        longer = []
        for tokens, times, score, last in paths:
            log_probs = model.ctc_log_probs(frame) if head == "ctc" else joiner_log_probs(model, frame, tokens)
            for symbol, log_prob in enumerate(log_probs.tolist()):
                emits = symbol != 0 and not (head == "ctc" and symbol == last)
                longer.append((tokens + (symbol,) * emits, times + (t,) * emits, score + log_prob, symbol))
        paths = longer
    return [path[:3] for path in paths]


def beam_search(model, head, width, automata=None, pooling=True):
    search, scorer = (CtcBeam, CtcScorer) if head == "ctc" else (TransducerBeam, TransducerScorer)
    return search(scorer(model), width, automata, pooling)


@pytest.mark.parametrize(("head", "context"), HEADS)
@pytest.mark.parametrize("phrases", [{}, {(1, 2): 0.7, (2, 2, 1): 1.1}])
def test_a_wide_beam_equals_exhaustive_search(heads, run, head, context, phrases):
    model, frames = heads(3, context), torch.randn(5, 8)
    totals = defaultdict(float)
    for tokens, _, score in every_path(model, head, frames):
        totals[tokens] += math.exp(score)
    expected = {
        tokens: math.log(total)
        + sum(weight * len(p) for p, weight in phrases.items() for i in range(5) if tokens[i : i + len(p)] == p)
        for tokens, total in totals.items()
    }
    automata = {"hotwords": hotword_automaton(phrases, 3, CPU)} if phrases else {}
    [found] = run(beam_search(model, head, 64, automata), frames[None])
    assert {tokens: score for tokens, (score, _) in found.items()} == pytest.approx(expected, abs=1e-4)


def test_ctc_prefix_search_finds_what_greedy_search_misses(heads, run):
    model = heads(2)
    model.ctc_head.weight.zero_()
    model.ctc_head.bias.copy_(torch.tensor([0.6, 0.4]).log())
    frames = torch.zeros(1, 2, 8)
    assert list(run(CtcGreedy(CtcScorer(model)), frames)[0]) == [()]
    tokens, (score, _) = next(iter(run(CtcBeam(CtcScorer(model), 4), frames)[0].items()))
    assert (tokens, math.exp(score)) == ((1,), pytest.approx(0.64))


@pytest.mark.parametrize("context", [1, 2, 3])
@pytest.mark.parametrize(("limit", "penalty"), [(1, 0.0), (3, 0.0), (2, -2.5)])
def test_greedy_search_equals_a_plain_loop(heads, run, context, limit, penalty):
    model, frames = heads(5, context), torch.randn(70, 8)
    expected = []
    for t, frame in enumerate(frames):
        for _ in range(limit):
            log_probs = joiner_log_probs(model, frame, [token for token, _ in expected])
            log_probs[0] -= penalty
            if not (token := int(log_probs.argmax())):
                break
            expected.append((token, t))
    [found] = run(TransducerGreedy(TransducerScorer(model, penalty), limit), frames[None])
    [(_, emissions)] = found.values()
    assert expected
    assert [emission[:2] for emission in emissions] == expected


@pytest.mark.parametrize(("head", "context"), HEADS)
def test_pooling_keeps_more_of_the_probability_and_invents_none(heads, run, head, context):
    model, frames = heads(4, context), torch.randn(4, 60, 8)
    pooled, plain = (
        [sum(math.exp(score) for score, _ in found.values()) for found in run(search, frames)]
        for search in (beam_search(model, head, 16), beam_search(model, head, 16, pooling=False))
    )
    assert all(less < more <= 1.001 for less, more in zip(plain, pooled))


@pytest.mark.parametrize("head", ["transducer", "ctc"])
@pytest.mark.parametrize("pooling", [False, True])
def test_rows_with_their_own_hotwords_in_pieces_equal_each_alone_and_whole(heads, run, head, pooling):
    rng, model = random.Random(0), heads(6)
    frames, lengths = torch.randn(5, 80, 8), [80, 66, 66, 3, 0]
    automata = [
        hotword_automaton({tuple(rng.choices(range(1, 6), k=row + 2)): 1.5 for _ in range(4)}, 6, CPU)
        for row in range(5)
    ]
    together = run(beam_search(model, head, 4, {"hotwords": union(tuple(automata))}, pooling), frames, lengths, piece=7)
    for row, found in enumerate(together):
        search = beam_search(model, head, 4, {"hotwords": automata[row]}, pooling)
        [alone] = run(search, frames[row : row + 1], [lengths[row]])
        assert list(found) == list(alone)
        for (score, emitted), (expected_score, expected) in zip(found.values(), alone.values()):
            assert score == pytest.approx(expected_score, abs=1e-3)
            assert [emission.frame for emission in emitted] == [emission.frame for emission in expected]


def whole(search, frames):
    empty, restarts = [[EMPTY] * search.width], torch.zeros(frames.shape[:2], dtype=torch.bool)
    return search.advance(search.start(1), empty, frames, [frames.shape[1]], [0], restarts)


def aligner(model, head, tokens):
    search, scorer = (CtcAlignment, CtcScorer) if head == "ctc" else (TransducerAlignment, TransducerScorer)
    return search(scorer(model), list(tokens))


@pytest.mark.parametrize(("head", "context"), HEADS)
def test_alignment_is_the_likeliest_path_of_the_transcript(heads, head, context):
    model, frames = heads(3, context), torch.randn(5, 8)
    paths = every_path(model, head, frames)
    for tokens in itertools.chain(*(itertools.product((1, 2), repeat=n) for n in (1, 3, 6))):
        search = aligner(model, head, tokens)
        state, [row] = whole(search, frames[None])
        score, slot = search.scores(state, final=True)[0].max(0)
        best, times = max(((s, times) for said, times, s in paths if said == tokens), default=(-math.inf, None))
        assert float(score) == pytest.approx(best, abs=1e-4)
        if times:
            assert [emission[:2] for emission in emissions(row[slot]).tolist()] == list(zip(tokens, times))


@pytest.mark.parametrize("head", ["transducer", "ctc"])
def test_a_narrow_band_follows_a_long_transcript(heads, run, monkeypatch, head):
    model, frames = heads(12), 3 * torch.randn(1, 300, 8)
    greedy = CtcGreedy(CtcScorer(model)) if head == "ctc" else TransducerGreedy(TransducerScorer(model))
    [tokens] = run(greedy, frames)[0]
    monkeypatch.setattr(alignment, "BAND", 40)
    search = aligner(model, head, tokens)
    state, [row] = whole(search, frames)
    score, slot = search.scores(state, final=True)[0].max(0)
    assert len(tokens) > 150
    assert tuple(emissions(row[slot])["token"]) == tokens
    assert score >= run(greedy, frames)[0][tokens][0] - 1e-3


@pytest.mark.parametrize("head", ["transducer", "ctc"])
def test_no_step_reads_a_value_from_the_device(heads, head):
    """Tensors on the meta device have no values, so any read fails."""
    model, meta = heads(20).to("meta"), torch.device("meta")
    automata = {"hotwords": hotword_automaton({(1, 2, 3): 1.0}, 20, meta)}
    greedy = CtcGreedy(CtcScorer(model)) if head == "ctc" else TransducerGreedy(TransducerScorer(model), 2)
    for search in greedy, beam_search(model, head, 4), beam_search(model, head, 4, automata):
        frame = search.scorer.project(torch.zeros(3, 1, 8, device=meta))[:, 0]
        assert {step.token.shape for step in search.step(search.start(3), frame)} == {(3, search.width)}
