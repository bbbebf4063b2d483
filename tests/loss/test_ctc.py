import itertools
import math
import random

import torch
import torch.nn.functional as F

from asr_recipe.loss.training import ctc_loss


def loss_of(log_probs, labels):
    tokens = torch.tensor([labels], dtype=torch.int64)
    return ctc_loss(log_probs[None], tokens, torch.tensor([len(log_probs)]), torch.tensor([len(labels)]))


def test_worked_example():
    loss, _ = loss_of(torch.tensor([[0.5, 0.4, 0.1], [0.3, 0.3, 0.4], [0.6, 0.1, 0.3]]).log(), [1, 2])
    assert (round(math.exp(-loss.item()), 4), round(loss.item(), 4)) == (0.261, 1.3432)


def test_loss_gradient_and_usability_equal_enumeration():
    for seed in range(40):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        frames, labels = rng.randint(1, 5), rng.choices([1, 2], k=rng.randint(0, 4))
        log_probs = torch.randn(frames, 3, dtype=torch.float64).log_softmax(1).requires_grad_()
        paths = [
            log_probs[range(frames), path].sum()
            for path in itertools.product(range(3), repeat=frames)
            if [symbol for symbol, _ in itertools.groupby(path) if symbol] == labels
        ]
        loss, usable = loss_of(log_probs, labels)
        expected = -torch.stack(paths).logsumexp(0) if paths else log_probs.sum() * 0
        assert usable.item() == bool(paths)
        torch.testing.assert_close(loss[0], expected)
        torch.testing.assert_close(*(torch.autograd.grad(value, log_probs) for value in (loss, expected)))


def test_a_padded_batch_equals_torch():
    torch.manual_seed(0)
    logits, tokens = torch.randn(4, 41, 6, requires_grad=True), torch.randint(1, 6, (4, 13))
    frames, labels, weights = torch.tensor([41, 30, 7, 1]), torch.tensor([13, 9, 0, 1]), torch.rand(4)
    expected = F.ctc_loss(logits.log_softmax(2).transpose(0, 1), tokens, frames, labels, reduction="none")
    log_probs = logits.log_softmax(2).masked_fill((torch.arange(41) >= frames[:, None])[:, :, None], torch.nan)
    loss, _ = ctc_loss(log_probs, tokens.masked_fill(torch.arange(13) >= labels[:, None], -1), frames, labels)
    torch.testing.assert_close(loss, expected)
    gradients = (torch.autograd.grad(value, logits, weights) for value in (loss, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_d6_six_equal_tokens_need_eleven_frames():
    log_probs = torch.zeros(4, 11, 3).log_softmax(2).requires_grad_()
    frames, labels = torch.tensor([11, 10, 8, 0]), torch.tensor([6, 6, 6, 0])
    loss, usable = ctc_loss(log_probs, torch.ones(4, 6, dtype=torch.int64), frames, labels)
    loss.sum().backward()
    assert usable.tolist() == [True, False, False, False]
    torch.testing.assert_close(loss, torch.tensor([11 * math.log(3), 0, 0, 0]))
    assert log_probs.grad.isfinite().all() and not log_probs.grad[1:].any()


def test_d7_an_empty_transcript_scores_its_blanks():
    log_probs = torch.randn(5, 4).log_softmax(1)
    loss, usable = loss_of(log_probs, [])
    assert usable.item()
    torch.testing.assert_close(loss[0], -log_probs[:, 0].sum())
