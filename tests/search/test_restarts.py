import numpy as np
import pytest
import torch

from asr_recipe.features import Fbank
from asr_recipe.search.beam import TransducerBeam
from asr_recipe.search.greedy import TransducerGreedy
from asr_recipe.search.restarts import BANDS, PAUSE_FRAMES, restarts
from asr_recipe.search.scorers import TdtScorer, TransducerScorer
from asr_recipe.search.tdt import TdtGreedy


@pytest.mark.parametrize("level", [0, 0.003])
def test_only_a_sound_after_a_long_pause_restarts_whole_or_in_chunks(level):
    rng = np.random.default_rng(0)
    samples = rng.normal(0, level, 16000 * 30).astype(np.float32)
    for second in 0, 1, 2.5, 6, 7, 25:
        samples[round(16000 * second) :][:3200] += rng.normal(0, 0.1, 3200)
    [features], _ = Fbank()(torch.from_numpy(samples)[None], torch.tensor([len(samples)]))
    [whole], state = restarts(features[None], 92 * 8), {"levels": torch.zeros(1, PAUSE_FRAMES, BANDS)}
    assert (0.04 * whole.nonzero()[:, 0]).tolist() == pytest.approx([0, 5.92, 24.92], abs=0.041)
    chunks = [restarts(features[None, 32 * i : 32 * i + 45], 8, state)[0] for i in range(92)]
    assert torch.equal(torch.cat(chunks), whole)


@pytest.mark.parametrize("piece", [1, 7, 1000])
@pytest.mark.parametrize("durations", [[], [1, 3]])
def test_after_a_restart_greedy_search_says_what_it_would_alone(heads, run, piece, durations):
    model, frames = heads(9), torch.randn(6, 40, 8)
    model.config.durations, model.duration_head = durations, torch.nn.Linear(8, 2)
    model.duration_head.bias[1] = 100  # so it stops at every third frame, and skips the marked one
    search = TdtGreedy(TdtScorer(model)) if durations else TransducerGreedy(TransducerScorer(model))
    marks = (torch.arange(40) == 21 - bool(durations)).repeat(6, 1)

    def said(found, start):
        return [[(e.token, e.frame - start) for e in row if e.frame >= start] for [(_, row)] in map(dict.values, found)]

    alone = said(run(search, frames[:, 21:]), 0)
    assert said(run(search, frames, piece=piece, restarts=marks), 21) == alone != said(run(search, frames), 21)


def test_a_beam_still_merges_equal_sequences_across_restarts(heads, run):
    model, frames = heads(3), torch.randn(1, 5, 8)
    search = TransducerBeam(TransducerScorer(model), 64)
    [found] = run(search, frames, restarts=torch.ones(1, 5, dtype=torch.bool))
    assert len(found) == 63  # every sequence of up to five tokens, once
    assert sum(np.exp(score) for score, _ in found.values()) == pytest.approx(1)
