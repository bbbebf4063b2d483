import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asr_recipe.errors import UserError
from asr_recipe.model.regulariser import INFERENCE, Regulariser
from asr_recipe.model.streaming import Chunking
from asr_recipe.train.batch_size import fit_batches, fits_in_memory
from asr_recipe.train.objective import Inputs, objective
from tests.train.small import LOSS, ONE, VALUES, NoDropping, batch, gradients, small_model, train_step


# Tracing the backward pass reorders random draws, so that case does without them.
@pytest.mark.parametrize(
    ("chunking", "constrain", "kind", "backend"),
    [(None, False, Regulariser, "eager"), (Chunking(8, 16), True, NoDropping, "aot_eager")],
)
def test_forward_pass_compiles_without_a_graph_break(chunking, constrain, kind, backend):
    model = small_model(causal=chunking is not None, factors=[2])
    compiled = torch.compile(objective, fullgraph=True, backend=backend, dynamic=False)

    def at(count, function):
        return gradients(function, model, batch(), chunking, kind(count * ONE, constrain))

    torch.testing.assert_close(at(3000, compiled), at(3000, objective), atol=1e-4, rtol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):  # the schedules move, the graph stays
        at(9000, compiled)


def test_a_step_never_reads_a_device_value():
    used = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used.add(function)
            return function(*args, **(kwargs or {}))

    step = train_step(small_model(causal=True))
    with Recorder():
        step(0, VALUES, [(0, batch()), (1, batch())])
    assert torch.ops.aten.sort.default in used  # so the optimiser was recorded too
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing is tagged for boolean masks, which are not used; they would show as `nonzero` on a GPU.
    assert {function for function in used if waiting & set(function.tags)} <= {torch.ops.aten.index.Tensor}


@pytest.mark.parametrize("chunking", [None, Chunking(8, 8)])
def test_gradients_do_not_depend_on_padding(chunking):
    model, regulariser = small_model(causal=True), NoDropping(3000 * ONE, constrain=True)
    tight, loose = (gradients(objective, model, batch(padding=n), chunking, regulariser) for n in (0, 23))
    torch.testing.assert_close(loose[0], tight[0])
    for padded, expected in zip(loose[1], tight[1]):
        torch.testing.assert_close(padded, expected, atol=1e-5 + 1e-3 * expected.abs().max().item(), rtol=0)


def test_d6_utterances_that_cannot_be_aligned_are_counted_and_harmless():
    inputs = batch(frames=(37, 13, 61), tokens=(6, 10, 3))
    inputs.tokens[0] = 7
    sums = train_step(small_model())(0, VALUES, [(0, inputs)])
    assert (sums["left_out"], sums["skipped"]) == (2, 0)
    assert 0 < sums["loss"] < 1000


def test_d7_empty_transcripts_cost_their_blanks():
    model, inputs = small_model(), batch(tokens=(0, 0, 0))
    _, sums = objective(model, LOSS, inputs, None, INFERENCE, ONE, ONE)
    frames, counts = model.encode(inputs.features, inputs.lengths)
    start = model.joiner.predictor_proj(model.predictor(torch.tensor([[-1, 0]])))
    blanks = model.joiner(model.joiner.encoder_proj(frames), start).log_softmax(-1)[..., 0]
    torch.testing.assert_close(sums["pruned"], -sum(row[:count].sum() for row, count in zip(blanks, counts)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_precision_learns_a_batch(precision, device):
    step = train_step(small_model(causal=True), device, precision=precision)
    inputs = Inputs(*(tensor.to(device) for tensor in batch()))
    assert fits_in_memory(step, 3, 61, 5)
    losses = [step(i, VALUES, [(i, inputs)])["loss"].item() for i in range(25)]
    assert 0 < losses[-1] < 0.7 * losses[0]


def test_t1_a_bad_step_changes_nothing_and_halves_the_loss_scale():
    step, bad = train_step(small_model(), precision="float16"), batch()
    bad.features[0, 5] = torch.nan
    before = step.flat.values.clone()
    sums = step(0, VALUES, [(0, bad)])
    assert (sums["skipped"], sums["loss"], step.loss_scale) == (1, 0, 0.5)
    assert torch.equal(step.flat.values, before)
    assert step(1, VALUES, [(0, batch())])["skipped"] == 0
    assert not torch.equal(step.flat.values, before)


@pytest.mark.gpu
def test_t3_a_shape_that_is_too_large_is_found_and_leaves_nothing_behind():
    step = train_step(small_model(), "cuda")
    assert fits_in_memory(step, 3, 61, 5)
    held = torch.cuda.memory_allocated()
    assert not fits_in_memory(step, 2, 400_000, 5)  # over 300 GB of attention weights
    assert torch.cuda.memory_allocated() < held + 1e6
    assert fits_in_memory(step, 3, 61, 5) and not step.flat.grads.any()


def test_t3_batches_shrink_until_the_worst_shape_fits():
    class Plan:
        def __init__(self, accumulate):
            self.seconds = 600 // accumulate

        def worst_shapes(self):
            return [(self.seconds, 100, 4), (max(1, self.seconds // 30), 3000, 120)]

    def memory_for(limit):
        return lambda rows, frames, tokens: rows * frames**2 <= limit

    assert fit_batches(Plan, memory_for(20 * 3000**2), 1) == 1
    assert fit_batches(Plan, memory_for(5 * 3000**2), 1) == 4
    with pytest.raises(UserError, match="single utterance of 30 s"):
        fit_batches(Plan, memory_for(2000**2), 1)


def test_every_process_scales_its_gradient_if_one_must(monkeypatch):
    monkeypatch.setattr("asr_recipe.train.world.World.gather", lambda _, own: [own, torch.float16])
    assert train_step(small_model(), precision="bfloat16").precision == torch.float16
