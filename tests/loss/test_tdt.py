import math
import random

import pytest
import torch

from asr_recipe.loss import joiner
from asr_recipe.loss.tdt import tdt_loss
from asr_recipe.loss.training import DurationHead, LossConfig, transducer_losses


def enumerated(tokens, skips, durations, frames, labels, sigma):
    """Lists every path; `tokens` is [T, S + 1, 2] and `skips` [T, S + 1, D]."""

    def paths(t, s):
        for i, d in enumerate(durations):
            if d and (t + d, s) == (frames, labels):
                yield [(t, s, 0, i)]
            for label in 0, 1:
                if t + d < frames and s + label <= labels and d + label:
                    yield from ([(t, s, label, i), *rest] for rest in paths(t + d, s + label))

    arcs = (torch.tensor(path).unbind(1) for path in paths(0, 0))
    scores = [(tokens[t, s, label] + skips[t, s, i] - sigma).sum() for t, s, label, i in arcs]
    return -torch.stack(scores).logsumexp(0)


@pytest.mark.parametrize("durations", [[0, 1], [0, 1, 2, 3, 4], [0, 1, 3], [0, 1, 2, 8]])
@pytest.mark.parametrize("banded", [False, True])
def test_loss_and_gradients_equal_enumeration(durations, banded):
    torch.manual_seed(len(durations))
    sizes = [(5, 2), (1, 3), (4, 0), (3, 3)]
    tokens, skips = (torch.randn(4, 5, 4, n, dtype=torch.float64) for n in (2, len(durations)))
    for row, (frames, labels) in enumerate(sizes):
        tokens[row, frames:], skips[row, :, labels + 1 :] = math.nan, math.nan
    if banded:
        tokens[0, :2, 2:], tokens[0, 3:, 0] = -math.inf, -math.inf
    inputs, weights = (tokens.requires_grad_(), skips.requires_grad_()), torch.rand(4, dtype=torch.float64)
    loss = tdt_loss(tokens, skips, durations, *torch.tensor(sizes).unbind(1), sigma=0.05)
    expected = torch.stack([enumerated(tokens[i], skips[i], durations, *size, 0.05) for i, size in enumerate(sizes)])
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, inputs) for each in (loss, expected)))


def test_a_path_may_jump_over_frames_that_it_cannot_stop_at():
    tokens = torch.full((2, 6, 2, 2), -math.inf)
    tokens[:, 0, 0, 1], tokens[0, 3, 1, 0] = -1.0, -2.0
    skips, lengths = torch.zeros(2, 6, 2, 3), torch.tensor([[6, 6], [1, 1]])
    loss = tdt_loss(tokens.requires_grad_(), skips, [0, 1, 3], *lengths)
    assert loss.tolist() == [3, math.inf]
    assert torch.autograd.grad(loss.sum(), tokens)[0].sum((1, 2, 3)).tolist() == [-2, 0]


def trainer_case(frames, labels, prune_range):
    shapes = (1, frames, 6), (1, labels + 1, 6), (1, frames, 4), (1, labels + 1, 4), (6, 4), (6,), (3, 4), (3,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    tokens, lengths = torch.randint(1, 6, (1, labels)), torch.tensor([[frames], [labels]])
    head, config = DurationHead([0, 1, 2], *inputs[6:]), LossConfig(prune_range=prune_range)
    _, loss, usable = transducer_losses(config, *inputs[:6], tokens, *lengths, torch.ones(()), head)
    assert usable.all()
    encoder, predictor, weight, bias = inputs[2:6]
    hidden = (encoder[0, :, None] + predictor[0]).tanh()
    symbols = torch.tensor([[0, token] for token in [*tokens[0].tolist(), 0]]).expand(frames, -1, -1)
    scores = (hidden @ weight.T + bias).log_softmax(2).gather(2, symbols)
    return inputs[2:], loss[0], scores, (hidden @ head.weight.T + head.bias).log_softmax(2)


@pytest.mark.parametrize("small_joiner", [0, 1000])
def test_the_trainers_loss_is_exact_when_the_band_holds_the_transcript(small_joiner, monkeypatch):
    monkeypatch.setattr(joiner, "SMALL_JOINER", small_joiner)
    torch.manual_seed(0)
    inputs, loss, scores, skips = trainer_case(4, 2, prune_range=5)
    expected = enumerated(scores, skips, [0, 1, 2], 4, 2, LossConfig().tdt_sigma)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs))


def test_a_narrow_band_always_has_a_path_and_never_adds_one():
    torch.manual_seed(0)
    draw = random.Random(0).randint
    for _ in range(20):
        frames, width = draw(1, 12), draw(2, 4)
        labels = draw(1, frames * (width - 1))
        _, loss, scores, skips = trainer_case(frames, labels, width)
        full = tdt_loss(scores[None], skips[None], [0, 1, 2], *torch.tensor([[frames], [labels]]), 0.05)
        assert full - 1e-9 <= loss < math.inf


def test_forward_and_backward_trace_whole():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 6, 3, n, requires_grad=True) for n in (2, 3)]
    arguments = *inputs, [0, 1, 3], torch.tensor([6, 4]), torch.tensor([2, 1])
    functions = tdt_loss, torch.compile(tdt_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(*arguments).sum(), inputs) for each in functions))
