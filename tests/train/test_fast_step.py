"""Compiling, CUDA graphs and Triton kernels must change nothing but the speed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from asr_recipe.compiling import compiled_regions, region
from asr_recipe.data.feeding.plan import Shape
from asr_recipe.errors import UserError
from asr_recipe.kernels import triton_kernels, use_triton
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.regulariser import Regulariser
from asr_recipe.train.objective import Inputs, objective
from asr_recipe.train.speed import first_compiled_step
from tests.train.small import LOSS, ONE, VALUES, NoDropping, batch, gradients, small_model, train_step

# About equal in size, as a plan's batches are. On a CPU the compiler writes other code for much longer sums.
SHAPES = [Shape(3, 61, 5), Shape(5, 47, 7), Shape(2, 87, 9)]
BATCHES = [batch(), batch((47, 33, 38, 21), (7, 2, 0, 3)), batch((87, 71), (6, 8))]


def trained(step, batches, steps):
    """The losses, and the change of the weights."""
    start = step.flat.values.clone()
    step.prepare(SHAPES)
    assert torch.equal(step.flat.values, start)
    assert not step.config.graphs or len(step._accumulate._graphs) == 2 * len(SHAPES)
    losses = []
    for i in range(steps):
        pair = [Inputs(*(x.to(step.world.device) for x in batches[(i + k) % len(batches)])) for k in (0, 1)]
        losses.append(step(i, VALUES._replace(lr=0.001), list(enumerate(pair, 2 * i)))["loss"])
    return torch.stack(losses).cpu(), (step.flat.values - start).cpu()


def assert_alike(actual, expected, tolerance):
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance / 10, atol=0)
    assert (actual[1] - expected[1]).norm() < tolerance * expected[1].norm()


@pytest.fixture(autouse=True)
def true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def no_dropping(monkeypatch):
    """Compiled code draws other random numbers."""
    monkeypatch.setattr(Regulariser, "survivors", NoDropping.survivors)


@pytest.mark.parametrize("views", [1, 2])
def test_rows_of_padding_change_nothing(views):
    model, inputs, loss = small_model(), batch(), replace(LOSS, consistency_weight=0.2 * (views - 1))
    features = torch.cat([inputs.features + view for view in range(views)])
    inputs = inputs._replace(features=features, lengths=inputs.lengths.repeat(views))
    padded = inputs.padded([Shape(9, 60, 9), Shape(5, 70, 8), Shape(9, 99, 9)])
    assert (padded.features.shape, padded.tokens.shape) == ((5 * views, 70, 80), (5, 8))
    (tight, tight_sums), (loose, loose_sums) = (
        objective(model, loss, each, None, NoDropping(3000 * ONE, True), ONE, ONE) for each in (inputs, padded)
    )
    torch.testing.assert_close(loose_sums, tight_sums)
    for actual, expected in zip(*(torch.autograd.grad(each, list(model.parameters())) for each in (loose, tight))):
        torch.testing.assert_close(actual, expected, atol=1e-5 + 1e-3 * expected.abs().max().item(), rtol=0)


def test_the_switch_of_a_compiled_step_turns_the_constraints_on_and_off():
    model = small_model()

    def gradient(constrain):
        return torch.cat(
            [x.flatten() for x in gradients(objective, model, batch(), None, NoDropping(ONE, constrain))[1]]
        )

    on, off = gradient(True), gradient(False)
    assert (on - off).norm() > 0.01 * off.norm()
    torch.testing.assert_close(gradient(torch.tensor(True)), on)
    torch.testing.assert_close(gradient(torch.tensor(False)), off)


def test_kernels_and_compiling_hold_only_in_the_thread_that_asks_for_them():
    is_compiled = region(lambda x: x + torch.compiler.is_compiling())
    with triton_kernels(True), compiled_regions(), ThreadPoolExecutor(1) as other:
        assert use_triton()
        assert other.submit(lambda: (use_triton(), is_compiled(ONE).item())).result() == (False, 1)


@pytest.mark.parametrize(("causal", "optimiser"), [(False, "muon"), (True, "scaled_adam")])
def test_graphs_train_as_the_plain_step_does(graph_device, causal, optimiser):
    settings = {"optimiser": optimiser, "precision": "float32"}
    padded = [each.padded(sorted(SHAPES, key=lambda shape: shape.frames)) for each in BATCHES]
    expected = trained(train_step(small_model(causal), graph_device, **settings), padded, 6)
    step = train_step(small_model(causal), graph_device, graphs=True, **settings)
    assert_alike(trained(step, BATCHES, 6), expected, 1e-2)
    assert len(step._accumulate._graphs) == 2 * len(SHAPES)  # whatever the chunk sizes


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        pytest.param("cpu", {}, marks=pytest.mark.slow),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"graphs": True, "kernels": True}, marks=pytest.mark.gpu),
    ],
)
def test_one_compilation_trains_every_shape_as_the_plain_step_does(device, settings, no_dropping, monkeypatch):
    expected = trained(train_step(small_model(True, [2]), device, precision="float32"), BATCHES, 6)
    set_stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda name: set_stance(name.replace("eager_", "fail_")))
    loss = replace(LOSS, backend="triton" if settings else "native")
    for _ in "first", "from the cache, as after a restart":
        torch.compiler.reset()
        counters["aot_autograd"].clear()
        step = train_step(small_model(True, [2]), device, True, loss, compile=True, precision="float32", **settings)
        assert_alike(trained(step, BATCHES, 6), expected, 5e-2)
    assert counters["aot_autograd"]["autograd_cache_hit"] == counters["aot_autograd"]["total"] > 0


def test_a_machine_without_a_compiler_trains_plainly_unless_told_to_compile(monkeypatch, caplog):
    def rehearse(step, shapes):
        if step.compiled:
            raise torch._dynamo.exc.TorchDynamoException("No working C++ compiler found")

    monkeypatch.setattr("asr_recipe.train.step.TrainStep._rehearse", rehearse)
    step = train_step(small_model(), compiled=True, precision="float32")
    assert_alike(trained(step, BATCHES, 2), trained(train_step(small_model()), BATCHES, 2), 1e-6)
    assert "No working C++ compiler" in caplog.text
    with pytest.raises(UserError, match="cannot compile: No working"):
        train_step(small_model(), compiled=True, compile=True).prepare(SHAPES)


def test_only_a_long_plan_is_compiled_and_not_from_its_first_step():
    def start(steps, device="cpu"):
        return first_compiled_step(ModelConfig(), 1_000_000, steps, 25, torch.device(device))

    assert start(1000) is None and start(10**6, "cuda") is None
    assert 20 < start(10**5) < 1000
