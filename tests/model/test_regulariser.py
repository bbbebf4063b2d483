import json

import pytest
import torch
from safetensors.torch import load_file

from asr_recipe.kernels.attention import SCORE_LIMIT, penalised
from asr_recipe.model import gradients
from asr_recipe.model.blocks import swoosh_l, swoosh_r
from asr_recipe.model.regulariser import Regulariser

BALANCERS = ["balancer_layer", "balancer_hidden", "balancer_conv2d", "balancer_decoder"]
WHITENS = ["whiten_one_group", "whiten_four_groups", "whiten_below_limit"]
t = torch.tensor


@pytest.fixture(scope="module")
def stored(reference):
    return load_file(reference / "training/regularisers.safetensors")


def constrained(x, kind, settings, valid, active=True):
    """Each setting is a quarter of the way along a ramp."""
    ramps = [(0, 4 * value, 400) for value in settings]
    return gradients.constrained(x[None], kind, ramps, t(100.0), valid[None], t(active))[0]


def gradient(case, x, grad, valid):
    x = x.clone().requires_grad_()
    if case["kind"] == "balancer":
        names = "min_positive", "max_positive", "min_abs", "max_abs", "grad_scale"
        y = constrained(x, "balance", [case[name] for name in names], valid)
    elif case["kind"] == "whiten":
        settings = case["whitening_limit"], case["grad_scale"]
        y = constrained(x.unflatten(-1, (case["num_groups"], -1)), "whiten", settings, valid).flatten(-2)
    else:
        y = gradients.kept_within(x, t([case["min"], case["max"]]), t(True))
    assert torch.equal(y, x)
    return torch.autograd.grad(y, x, grad)[0]


@pytest.mark.parametrize("name", [*BALANCERS, *WHITENS, "limit_param_value"])
@pytest.mark.parametrize("padding", [0, 3])
def test_gradients_equal_icefalls_whatever_the_padding(reference, stored, name, padding):
    case = json.loads((reference / "training/regularisers.json").read_text())[name]
    x, grad, expected = (
        stored[f"{name}.{key}"].movedim(case.get("channel_dim", -1), -1) for key in ("x", "grad_out", "grad_in")
    )
    extra = torch.zeros(padding, *x.shape[1:])
    valid = torch.arange(len(x) + padding) < len(x)
    actual = gradient(case, torch.cat([x, extra + 50]), torch.cat([grad, extra]), valid)
    assert ((actual[: len(x)] - expected).abs() <= 1e-5 * expected.abs().clamp(min=1)).all()
    assert not actual[len(x) :].any()


@pytest.mark.parametrize(("name", "function"), [("l", swoosh_l), ("r", swoosh_r)])
def test_swoosh(stored, name, function):
    x = stored["swoosh.x"].clone().requires_grad_()
    y = function(x)
    torch.testing.assert_close(y, stored[f"swoosh.{name}"], atol=1e-5, rtol=1e-5)
    assert torch.equal(function(x.detach()), y)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], stored[f"swoosh.{name}_deriv"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("count", "rate"), [(0, 0.2), (2000, 0.125), (4000, 0.05), (10000, 0.025), (1e6, 0)])
def test_schedules_interpolate_and_set_the_rate_of_dropping(count, rate):
    regulariser, schedule = Regulariser(t(float(count))), ((0, 0.2), (4000, 0.05), (16000, 0))
    assert regulariser.value(schedule).item() == pytest.approx(rate, abs=1e-6)
    torch.manual_seed(0)
    dropped = regulariser.dropout(torch.ones(200, 3, 100), schedule)
    assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(dropped[:, 0], dropped[:, 2])


@pytest.mark.parametrize("padding", [0, 3])
def test_the_score_penalty_equals_icefalls_whatever_the_padding(stored, padding):
    x, grad, expected = (
        torch.nn.functional.pad(stored[f"score_penalty.{key}"], (0, padding, 0, padding), value=fill)
        for key, fill in (("x", 50), ("grad_out", 0), ("grad_in", 0))
    )
    real = torch.arange(6 + padding) < 6
    actual = torch.autograd.grad(penalised(x.requires_grad_(), real, 1e-4 * real[:, None], SCORE_LIMIT), x, grad)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_a_nearly_constant_channel_gets_a_correction_of_the_usual_size():
    torch.manual_seed(0)
    x, valid = (0.3 + 3e-5 * torch.randn(200, 50)).requires_grad_(), torch.ones(200, dtype=torch.bool)
    correction = torch.autograd.grad(constrained(x, "balance", [0.1, 0.9, 0.2, 10, 0.04], valid).sum(), x)[0] - 1
    torch.testing.assert_close(correction.square().mean(0).sqrt(), torch.full((50,), 0.04), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("kind", "settings"), [("balance", [0.45, 0.55, 0.2, 1, 0.1]), ("whiten", [2, 0.1])])
def test_a_constraint_acts_alike_in_bfloat16_and_not_at_all_when_switched_off(kind, settings):
    torch.manual_seed(0)
    x = (3 + torch.randn(900, 1, 4) @ torch.randn(4, 40) + torch.randn(900, 1, 40)).bfloat16()
    grad, valid = torch.randn_like(x), torch.arange(900) < 800
    grad[800:] = 0

    def correction(dtype, active=True):
        leaf = x.to(dtype).requires_grad_()
        return torch.autograd.grad(constrained(leaf, kind, settings, valid, active), leaf, grad.to(dtype))[0] - grad

    exact = correction(torch.float32)
    assert exact.norm() > 0.05 * grad.float().norm()
    assert (correction(torch.bfloat16) - exact).norm() < 0.03 * exact.norm()
    assert not correction(torch.bfloat16, active=False).any()
