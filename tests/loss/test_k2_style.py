"""The k2-style functions against the outputs of the real k2, and against enumeration of every path."""

import itertools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import asr_recipe.loss as k2
from asr_recipe.errors import UserError

TYPES = ["regular", "modified", "constrained"]
CASES = [
    "regular_default",
    "regular_plain_r2",
    "regular_smooth_delay",
    "modified",
    "modified_delay_r2",
    "modified_tokens_equal_frames",
    "constrained",
    "empty_transcript",
    "more_tokens_than_frames",
    "range_widened",
    "range_narrowed",
]


@pytest.fixture(params=CASES)
def case(request, reference):
    settings = json.loads((reference / "losses/cases.json").read_text())
    assert sorted(settings) == sorted(CASES)
    tensors = load_file(reference / "losses/losses.safetensors")
    prefix = request.param + "."
    return settings[request.param] | {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def check_loss(loss, expected, weights=None, gradients=()):
    assert loss.shape == expected.shape
    assert ((loss - expected).abs() <= 1e-4 * expected.abs().clamp(min=1)).all()
    for leaf, gradient in gradients:
        close(torch.autograd.grad(loss, leaf, weights, retain_graph=True)[0], gradient)


def options(case):
    return {"rnnt_type": case["rnnt_type"], "delay_penalty": case["delay_penalty"], "reduction": "none"}


def test_reference_in_a_batch(case):
    am, lm, pruned, full = (case[name].requires_grad_() for name in ("am", "lm", "pruned_logits", "full_logits"))
    symbols, boundary, weights = case["symbols"], case["boundary"], case["loss_weights"]
    loss, (px_grad, py_grad) = k2.rnnt_loss_smoothed(
        lm, am, symbols, 0, case["lm_only_scale"], case["am_only_scale"], boundary, **options(case), return_grad=True
    )
    check_loss(loss, case["simple_loss"], weights, [(am, case["grad_am"]), (lm, case["grad_lm"])])
    close(px_grad, case["px_grad"])
    close(py_grad, case["py_grad"])
    assert not px_grad.requires_grad

    ranges = k2.get_rnnt_prune_ranges(px_grad, py_grad, boundary, case["s_range"])
    assert ranges.shape[2] == case["returned_range_width"] and ranges.dtype == torch.int64
    assert torch.equal(ranges, case["ranges"]) or not case["ranges_tie_free"]
    am_pruned, lm_pruned = k2.do_rnnt_pruning(am, lm, case["ranges"])
    assert torch.equal(am_pruned, case["am_pruned"]) and torch.equal(lm_pruned, case["lm_pruned"])

    loss = k2.rnnt_loss_pruned(pruned, symbols, case["ranges"], 0, boundary, **options(case))
    check_loss(loss, case["pruned_loss"], weights, [(pruned, case["grad_pruned_logits"])])
    loss = k2.rnnt_loss(full, symbols, 0, boundary, **options(case))
    check_loss(loss, case["full_loss"], weights, [(full, case["grad_full_logits"])])


def test_reference_one_utterance_at_a_time(case):
    for row, (frames, labels) in enumerate(zip(case["T"], case["S"])):
        one, time, positions = slice(row, row + 1), slice(frames), slice(labels + 1)
        symbols, weights = case["symbols"][one, :labels], case["loss_weights"][one]

        full = case["full_logits"][one, time, positions].requires_grad_()
        loss = k2.rnnt_loss(full, symbols, 0, **options(case))
        check_loss(loss, case["full_loss"][one], weights, [(full, case["grad_full_logits"][one, time, positions])])

        ranges, pruned = case["ranges"][one, time], case["pruned_logits"][one, time].requires_grad_()
        loss = k2.rnnt_loss_pruned(pruned, symbols, ranges, 0, **options(case))
        check_loss(loss, case["pruned_loss"][one], weights, [(pruned, case["grad_pruned_logits"][one, time])])

        if case["am_only_scale"]:
            continue  # k2 takes the unigram from the whole padded batch
        am, lm = case["am"][one, time].requires_grad_(), case["lm"][one, positions].requires_grad_()
        loss, grads = k2.rnnt_loss_smoothed(
            lm, am, symbols, 0, case["lm_only_scale"], 0.0, **options(case), return_grad=True
        )
        gradients = [(am, case["grad_am"][one, time]), (lm, case["grad_lm"][one, positions])]
        check_loss(loss, case["simple_loss"][one], weights, gradients)
        if case["rnnt_type"] != "regular":  # here the real k2's windows, too, depend on the padded label count
            grads = [F.pad(grad, (0, 0, 0, max(case["S"]) - labels)) for grad in grads]
        alone = k2.get_rnnt_prune_ranges(*grads, case["boundary"][one], case["returned_range_width"])
        assert torch.equal(alone, ranges[:, :, : grads[1].shape[1]]) or not case["ranges_tie_free"]


def test_logprobs_and_the_recursion_give_the_reference(case):
    symbols, boundary, kind = case["symbols"], case["boundary"], case["rnnt_type"]
    scales = case["lm_only_scale"], case["am_only_scale"]
    for name, (px, py) in {
        "full_loss": k2.get_rnnt_logprobs_joint(case["full_logits"], symbols, 0, kind, boundary),
        "pruned_loss": k2.get_rnnt_logprobs_pruned(case["pruned_logits"], symbols, case["ranges"], 0, boundary, kind),
        "simple_loss": k2.get_rnnt_logprobs_smoothed(case["lm"], case["am"], symbols, 0, *scales, boundary, kind),
    }.items():
        penalty = case["delay_penalty"] * ((boundary[:, 3:] - 1) / 2 - torch.arange(px.shape[2]))
        total, (px_grad, py_grad) = k2.mutual_information_recursion(px + penalty[:, None], py, boundary, True)
        check_loss(-total, case[name])
    close(px_grad, case["px_grad"])
    close(py_grad, case["py_grad"])


def test_worked_example():
    blank = torch.tensor([[0.3, 0.5, 0.8], [0.2, 0.2, 0.9]])
    a, b = torch.tensor([[0.6, 0, 0], [0.7, 0, 0]]), torch.tensor([[0, 0.4, 0], [0, 0.7, 0]])
    logits = torch.stack([blank, a, b, 1 - blank - a - b], 2).log()
    loss = k2.rnnt_loss(logits[None], torch.tensor([[1, 2]]), 0).item()
    assert (round(math.exp(-loss), 4), round(loss, 4)) == (0.4941, 0.7050)


def enumerated_loss(log_probs, labels, blank, kind, delay_penalty=0.0):
    """Add up every way to give each label a frame. `log_probs` is [T, S + 1, V]."""
    frames = len(log_probs)
    choose = itertools.combinations_with_replacement if kind == "regular" else itertools.combinations
    paths = []
    for times in choose(range(frames), len(labels)):
        score = sum(log_probs[t, s, labels[s]] + delay_penalty * ((frames - 1) / 2 - t) for s, t in enumerate(times))
        for t in range(frames):
            if kind != "modified" or t not in times:
                score = score + log_probs[t, sum(time <= t for time in times), blank]
        paths.append(score)
    return -torch.stack(paths).logsumexp(0)


@pytest.mark.parametrize("kind", TYPES)
def test_losses_and_gradients_equal_enumeration(kind):
    for seed in range(15):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        frames, blank, penalty = rng.randint(1, 4), rng.randrange(4), rng.choice([0.0, 0.3])
        labels = rng.choices([v for v in range(4) if v != blank], k=rng.randint(0, 4 if kind == "regular" else frames))
        symbols = torch.tensor([labels], dtype=torch.int64)
        am, lm = (torch.randn(1, n, 4, dtype=torch.float64, requires_grad=True) for n in (frames, len(labels) + 1))
        logits = am[:, :, None] + lm[:, None]
        expected = enumerated_loss(logits[0].log_softmax(2), labels, blank, kind, penalty)
        gradients = torch.autograd.grad(expected, (am, lm), retain_graph=True)
        ranges = torch.arange(len(labels) + 1).expand(1, frames, -1)
        for loss in (
            k2.rnnt_loss(logits, symbols, blank, None, kind, penalty),
            k2.rnnt_loss_simple(lm, am, symbols, blank, None, kind, penalty),
            k2.rnnt_loss_pruned(logits, symbols, ranges, blank, None, kind, penalty),
        ):
            torch.testing.assert_close(loss, expected, atol=1e-10, rtol=0)
            torch.testing.assert_close(torch.autograd.grad(loss, (am, lm), retain_graph=True), gradients)
        torch.testing.assert_close(
            k2.get_rnnt_logprobs(lm, am, symbols, blank, kind), k2.get_rnnt_logprobs_joint(logits, symbols, blank, kind)
        )


def test_hat_loss_equals_enumeration():
    torch.manual_seed(0)
    logits, labels = torch.randn(1, 3, 3, 5), [2, 4]
    blank = logits[0, :, :, :1].sigmoid()
    log_probs = torch.cat([blank, (1 - blank) * logits[0, :, :, 1:].softmax(2)], 2).log()
    loss = k2.rnnt_loss_pruned(logits, torch.tensor([labels]), torch.arange(3).expand(1, 3, 3), 0, use_hat_loss=True)
    close(loss, enumerated_loss(log_probs, labels, 0, "regular"))


def test_fastemit_scales_the_label_gradient_and_keeps_the_loss():
    torch.manual_seed(0)
    logits, symbols = torch.randn(1, 5, 4, 6, requires_grad=True), torch.tensor([[3, 1, 3]])
    total, (px_grad, py_grad) = k2.mutual_information_recursion(
        *k2.get_rnnt_logprobs_joint(logits, symbols, 0), return_grad=True
    )
    label, blank = 1.25 * F.pad(px_grad[:, :, :5].mT, (0, 1))[..., None], py_grad.mT[..., None]
    next_label, blank_id = F.one_hot(torch.tensor([3, 1, 3, 0]), 6), F.one_hot(torch.tensor(0), 6)
    loss = k2.rnnt_loss(logits, symbols, 0, fastemit=0.25)
    close(loss, -total[0])
    expected = (label + blank) * logits.softmax(3) - label * next_label - blank * blank_id
    close(torch.autograd.grad(loss, logits)[0], expected)


@pytest.mark.parametrize("extra_frame", [0, 1])
def test_recursion_on_any_scores_with_a_moved_start(extra_frame):
    torch.manual_seed(0)
    px, py = torch.randn(1, 4, 7 + extra_frame, requires_grad=True), torch.randn(1, 5, 7, requires_grad=True)
    alpha = {(1, 2): torch.tensor(0.0)}
    for s, t in itertools.product(range(1, 4), range(2, 7)):
        arcs = [(px, (s - 1, t - 1 + extra_frame)), (py, (s, t - 1))]
        if paths := [alpha[node] + scores[0][node] for scores, node in arcs if node in alpha]:
            alpha[s, t] = torch.stack(paths).logsumexp(0)
    total, occupancies = k2.mutual_information_recursion(px, py, torch.tensor([[1, 2, 3, 6]]), return_grad=True)
    expected = torch.autograd.grad(alpha[3, 6], (px, py))
    close(total[0], alpha[3, 6])
    close(occupancies, expected)
    close(torch.autograd.grad(total, (px, py)), expected)


def test_no_path_is_an_infinite_loss_without_gradient():
    logits = torch.zeros(2, 2, 4, 5, requires_grad=True)
    boundary = torch.tensor([[0, 0, 3, 2], [0, 0, 1, 2]])
    loss = k2.rnnt_loss(logits, torch.ones(2, 3, dtype=torch.int64), 0, boundary, "modified", reduction="none")
    loss.sum().backward()
    assert loss[0] == math.inf and loss[1].isfinite()
    assert not logits.grad[0].any() and logits.grad[1].isfinite().all()


def test_long_utterances_keep_their_precision():
    torch.manual_seed(0)
    lm, am, symbols = torch.randn(1, 151, 20) * 3, torch.randn(1, 800, 20) * 3, torch.randint(1, 20, (1, 150))
    loss, occupancies = k2.rnnt_loss_simple(lm, am, symbols, 0, return_grad=True)
    exact, exact_occupancies = k2.rnnt_loss_simple(lm.double(), am.double(), symbols, 0, return_grad=True)
    check_loss(loss, exact)
    torch.testing.assert_close(occupancies, exact_occupancies, atol=2e-3, rtol=0, check_dtype=False)


def test_reductions():
    torch.manual_seed(0)
    arguments = torch.randn(3, 4, 3, 5), torch.randint(1, 5, (3, 2)), 0
    each = k2.rnnt_loss(*arguments, reduction="none")
    close(k2.rnnt_loss(*arguments), each.mean())
    close(k2.rnnt_loss(*arguments, reduction="sum"), each.sum())


def test_mistakes_are_named():
    lm, am, symbols = torch.zeros(1, 3, 5), torch.zeros(1, 6, 5), torch.tensor([[1, 2]])
    with pytest.raises(UserError, match="lm comes before am"):
        k2.rnnt_loss_simple(am, lm, symbols, 0)
    with pytest.raises(UserError, match="end label, end frame"):
        k2.rnnt_loss_simple(lm, am, symbols, 0, torch.tensor([[0, 0, 6, 2]]))
    with pytest.raises(UserError, match="rnnt_type=Regular"):
        k2.rnnt_loss_simple(lm, am, symbols, 0, rnnt_type="Regular")
    with pytest.raises(UserError, match="reduction=avg"):
        k2.rnnt_loss_simple(lm, am, symbols, 0, reduction="avg")
