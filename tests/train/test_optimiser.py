import json

import pytest
import torch
from safetensors.torch import load_file

from asr_recipe.config import load_config
from asr_recipe.train.flat import FlatParameters
from asr_recipe.train.muon import STEP_RMS, Muon
from asr_recipe.train.scaled_adam import ScaledAdam
from asr_recipe.train.schedule import Position, ScheduleConfig


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize("with_bad_steps", [False, True])
def test_scaled_adam_and_eden_equal_icefalls(reference, group, with_bad_steps):
    """Steps with a gradient that is not finite must leave no trace at all."""
    stored = load_file(reference / "training/scaled_adam.safetensors")
    settings = json.loads((reference / "training/scaled_adam.json").read_text())["groups"][group]
    flat = FlatParameters({name: torch.nn.Parameter(stored[f"init.{name}"].clone()) for name in settings["params"]})
    optimiser = ScaledAdam(flat)
    eden = ScheduleConfig(lr=0.045 * settings["lr_scale"], reference_seconds=1, lr_batches=75, lr_warmup_batches=30)
    for n in range(1, 201):
        lr = eden.at(Position(n - 1, n, (n - 1) / 60, 0)).lr
        assert lr == pytest.approx(stored["lr"][n - 1, group].item(), rel=1e-9)
        if with_bad_steps and n in (1, 4, 11, 101):
            flat.grads[0, 0] = torch.nan if n % 2 else torch.inf
            assert not optimiser.step(torch.tensor(lr))
        for name, grad in flat.named(flat.grads).items():
            if f"grads.{name}" in stored:
                grad.copy_(stored[f"grads.{name}"][n - 1])
        assert optimiser.step(torch.tensor(lr))
        for name, value in flat.parameters.items() if n in (1, 4, 10, 50, 200) else ():
            expected = stored[f"step{n}.{name}"]
            torch.testing.assert_close(value.data, expected, atol=1e-4 * expected.square().mean().sqrt().item(), rtol=0)


@pytest.mark.parametrize(
    ("recipe", "gpus", "lr_epochs", "start"), [("librispeech", 4, 3.5, 0.1), ("aishell", 2, 18, 0.5)]
)
@pytest.mark.parametrize(("batch", "epoch"), [(1, 0), (250, 0), (1000, 1), (30000, 11)])
def test_recipes_follow_icefalls_batch_counts(recipe, gpus, lr_epochs, start, batch, epoch):
    position = Position((batch - 1) * gpus * 1000, batch * gpus * 1000, epoch + 0.7, 0)
    values = load_config({"recipe": recipe}).schedule.at(position)
    decay = (1 + (batch / 7500) ** 2) ** -0.25 * (1 + (epoch / lr_epochs) ** 2) ** -0.25
    assert values.lr == pytest.approx(0.045 * decay * (start + (1 - start) * min(1, batch / 500)))
    assert values.regulariser_count == pytest.approx((batch - 1) * 1000 * gpus / 600)
    assert values.warmth == pytest.approx(min(1, batch / 2000))


@pytest.mark.parametrize("kind", ["eden", "plan"])
def test_t9_latency_terms_start_only_after_warm_up(kind):
    run = [ScheduleConfig(kind).at(Position(4000 * i, 4000 * (i + 1), 0, i / 20000)) for i in range(0, 20000, 50)]
    assert all(values.latency_scale == 0 for values in run if values.warmth < 1)
    assert run[0].warmth < 0.01
    assert run[-1].latency_scale == 1


@pytest.mark.parametrize("shape", [(40, 90), (90, 40)])
def test_muon_steps_along_the_polar_factor_and_leaves_other_tensors_to_scaled_adam(shape):
    torch.manual_seed(0)
    start = {"encoder.weight": torch.randn(shape), "encoder.bias": torch.randn(40), "joiner.weight": torch.randn(shape)}
    grads, steps = {name: torch.randn_like(value) for name, value in start.items()}, []
    for kind in ScaledAdam, Muon:
        flat = FlatParameters({name: torch.nn.Parameter(value.clone()) for name, value in start.items()})
        optimiser = kind(flat)
        for scale in torch.nan, 1:  # the first step must be skipped
            for name, grad in flat.named(flat.grads).items():
                grad.copy_(scale * grads[name])
            optimiser.step(torch.tensor(0.01))
        steps.append({name: value.data - start[name] for name, value in flat.parameters.items()})
    adam, muon = steps
    assert all(torch.equal(adam[name], muon[name]) for name in ("encoder.bias", "joiner.weight"))
    left, _, right = torch.linalg.svd(adam["encoder.weight"], full_matrices=False)
    in_its_basis = left.T @ muon["encoder.weight"] @ right.T / (0.01 * STEP_RMS * 90**0.5)
    assert (in_its_basis - torch.eye(40)).abs().max() < 0.35  # the iteration trades exactness for speed
    assert (in_its_basis - in_its_basis.diag().diag()).abs().max() < 0.01
