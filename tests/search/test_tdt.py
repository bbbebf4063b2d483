import pytest
import torch

from asr_recipe.search.scorers import TdtScorer
from asr_recipe.search.tdt import MOST_TOKENS_PER_FRAME, TdtGreedy


def with_durations(model, durations):
    model.config.durations, model.duration_head = durations, torch.nn.Linear(8, len(durations))
    return model


def plainly(model, frames):
    """(token, frame) pairs and the number of steps, from the model's own modules."""
    found, steps, t = [], 0, 0
    while t < len(frames):
        history = model.predictor.with_start(torch.tensor([[token for token, _ in found]], dtype=torch.int64))
        predicted = model.joiner.predictor_proj(model.predictor(history)[0, -1])
        hidden = (model.joiner.encoder_proj(frames[t]) + predicted).tanh()
        token, skip = (
            int(model.joiner.output(hidden).argmax()),
            model.config.durations[model.duration_head(hidden).argmax()],
        )
        found += [(token, t)] * (token != 0)
        stuck = sum(frame == t for _, frame in found) == MOST_TOKENS_PER_FRAME
        t, steps = t + (skip or int(token == 0 or stuck)), steps + 1
    return found, steps


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("piece", [1, 3, 1000])
def test_batches_and_chunks_equal_the_plain_search_in_tokens_and_steps(heads, run, seed, piece):
    model, lengths = with_durations(heads(4, seed=seed), [0, 1, 2, 5]), [30, 17, 1, 0]
    frames, search = torch.randn(4, 30, 8), TdtGreedy(TdtScorer(model))
    expected, steps = zip(*(plainly(model, row[:length]) for row, length in zip(frames, lengths)))
    found = [emissions for row in run(search, frames, lengths, piece) for _, emissions in row.values()]
    assert [[emission[:2] for emission in row] for row in found] == list(expected)
    assert search.scorer.evaluations == sum(steps)


def test_a_model_that_never_moves_on_is_moved(heads, run):
    model = with_durations(heads(4), [0, 1])
    model.duration_head.bias[0] = model.joiner.output.bias[3] = 100
    [found] = run(TdtGreedy(TdtScorer(model)), torch.randn(1, 3, 8))
    assert list(found) == [(3,) * 3 * MOST_TOKENS_PER_FRAME]
