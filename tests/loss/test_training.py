"""The trainer's transducer losses, against the k2-style functions (which equal the real k2) used as icefall does."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import asr_recipe.loss as k2
from asr_recipe.compiling import compiled_regions
from asr_recipe.errors import UserError
from asr_recipe.graphs import Graphed
from asr_recipe.loss import joiner
from asr_recipe.loss.lattice import lattice
from asr_recipe.loss.training import DurationHead, LossConfig, ctc_loss, transducer_losses
from tests.graph_recorder import Tape

TYPES = ["regular", "modified", "constrained"]
ONE = torch.tensor(1.0)


def make_batch(frames, labels, seed=0, dtype=torch.float32):
    """The six differentiable inputs, then tokens and lengths. Padding is random."""
    torch.manual_seed(seed)
    size, time, positions = len(frames), max(frames), max(labels) + 1
    shapes = [(size, time, 9), (size, positions, 9), (size, time, 7), (size, positions, 7), (9, 7), (9,)]
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return [*leaves, torch.randint(1, 9, (size, positions - 1)), torch.tensor(frames), torch.tensor(labels)]


def one_utterance(batch, row):
    am, lm, encoder, predictor, weight, bias, tokens, frames, labels = batch
    one, time, positions = slice(row, row + 1), slice(frames[row]), slice(labels[row] + 1)
    scores = am[one, time], lm[one, positions], encoder[one, time], predictor[one, positions]
    return [*scores, weight, bias, tokens[one, : labels[row]], frames[one], labels[one]]


def with_gradients(batch, simple, pruned, *_):
    weights = torch.linspace(0.5, 2, len(simple), device=simple.device)
    return simple, pruned, torch.autograd.grad((0.5 * simple + pruned) @ weights.to(simple.dtype), batch[:6])


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(params=["whole", "pieces"])
def joiner_method(request, monkeypatch):
    if request.param == "pieces":
        monkeypatch.setattr(joiner, "SMALL_JOINER", 0)
        monkeypatch.setitem(joiner.PIECE_SIZE, "cpu", 600)


@pytest.fixture
def stand_in_k2(monkeypatch):
    monkeypatch.setitem(sys.modules, "k2", k2)
    yield
    sys.modules.pop("asr_recipe.loss.k2_adapter", None)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("latency_scale", [0.0, 0.5])
def test_equals_the_k2_style_recipe(kind, latency_scale, joiner_method):
    batch = am, lm, encoder, predictor, weight, bias, tokens, frames, labels = make_batch([17, 9, 12], [8, 2, 6])
    boundary = F.pad(torch.stack([labels, frames], 1), (2, 0))
    options = {"boundary": boundary, "rnnt_type": kind, "reduction": "none"}
    options |= {"delay_penalty": 0.04 * latency_scale, "fastemit": 0.2 * latency_scale}
    simple, occupancies = k2.rnnt_loss_smoothed(lm, am, tokens, 0, 0.25, 0.0, return_grad=True, **options)
    ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, 3)
    logits = F.linear(sum(k2.do_rnnt_pruning(encoder, predictor, ranges)).tanh(), weight, bias)
    expected = with_gradients(batch, simple, k2.rnnt_loss_pruned(logits, tokens, ranges, 0, **options))

    config = LossConfig(rnnt_type=kind, prune_range=3, delay_penalty=0.04, fastemit=0.2)
    close(with_gradients(batch, *transducer_losses(config, *batch, torch.tensor(latency_scale))), expected)


@pytest.mark.parametrize("kind", TYPES)
def test_an_utterance_is_the_same_alone_and_in_any_batch(kind):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        config = LossConfig(rnnt_type=kind, prune_range=int(rng.integers(2, 7)), delay_penalty=0.02)
        frames = rng.integers(1, 25, 4)
        labels = rng.integers(0, np.minimum(config.max_tokens(frames), 14) + 1)
        batch = make_batch(frames.tolist(), labels.tolist(), seed)
        batch[6][torch.arange(batch[6].shape[1]) >= batch[8][:, None]] = -1
        alone = [transducer_losses(config, *one_utterance(batch, row), ONE) for row in range(4)]
        together = transducer_losses(config, *batch, ONE)
        assert together[2].all() and together[1].isfinite().all()
        close(with_gradients(batch, *together), with_gradients(batch, *map(torch.cat, zip(*alone))))


def test_the_unigram_leaves_padding_out():
    batch = make_batch([9, 0], [3, 8])
    am, lm, *_, tokens, _, _ = one_utterance(batch, 0)
    simple, _, _ = transducer_losses(LossConfig(am_only_scale=0.2), *batch, ONE)
    close(simple[0], k2.rnnt_loss_smoothed(lm, am, tokens, 0, 0.25, 0.2))


@pytest.mark.parametrize("kind", TYPES)
def test_d6_what_cannot_be_aligned_is_left_out(kind, joiner_method):
    config = LossConfig(rnnt_type=kind, am_only_scale=0.1)
    most = config.max_tokens(2)
    batch = make_batch([2, 2, 2, 0, 0], [most, most + 1, 10, 0, 3])
    losses = transducer_losses(config, *batch, ONE)
    simple, pruned, gradients = with_gradients(batch, *losses)
    assert losses[2].tolist() == [True, False, False, False, False]
    for values in (simple, pruned, *gradients[:4]):
        assert values.isfinite().all() and values[0].any() and not values[1:].any()


def test_d7_a_batch_of_empty_transcripts_scores_its_blanks(joiner_method):
    batch = _, _, encoder, predictor, weight, bias, *_ = make_batch([6, 4], [0, 0])
    _, pruned, gradients = with_gradients(batch, *transducer_losses(LossConfig(), *batch, ONE))
    blank = F.linear((encoder + predictor).tanh(), weight, bias).log_softmax(2)[:, :, 0]
    close(pruned, -torch.stack([blank[0].sum(), blank[1, :4].sum()]))
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("broken", [0, 2])
def test_t1_a_nan_is_not_hidden_from_the_trainer(broken):
    batch = make_batch([6, 4], [2, 3])
    batch[broken].data[1, 2, 0] = torch.nan
    simple, pruned, gradients = with_gradients(batch, *transducer_losses(LossConfig(), *batch, ONE))
    assert (simple + pruned).isnan().tolist() == [False, True] and gradients[broken].isnan().any()


def test_lattices_stay_in_float32_under_autocast(joiner_method):
    batch = make_batch([30, 21], [4, 3])
    rounded = [x.bfloat16() for x in batch[:4]]
    expected = with_gradients(batch, *transducer_losses(LossConfig(), *(x.float() for x in rounded), *batch[4:], ONE))
    with torch.autocast("cpu", torch.bfloat16):
        losses = transducer_losses(LossConfig(), *(x.bfloat16() for x in batch[:4]), *batch[4:], ONE)
    simple, pruned, gradients = with_gradients(batch, *losses)
    close(simple, expected[0])
    torch.testing.assert_close(pruned, expected[1], atol=0, rtol=5e-3)
    assert all((a - b).norm() < 0.05 * b.norm() for a, b in zip(gradients, expected[2]))


@pytest.fixture
def custom_ops_obey_the_tape(monkeypatch):
    """The tape sees a custom op as one operation. This holds its inside to the same rules."""
    note = Tape.__torch_dispatch__

    def look_inside(tape, operation, types, args=(), kwargs=None):
        if operation.namespace == "asr_recipe":
            with Tape():
                operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        return note(tape, operation, types, args, kwargs)

    monkeypatch.setattr(Tape, "__torch_dispatch__", look_inside)


@pytest.mark.parametrize("family", ["constrained", "durations"])
def test_one_compilation_serves_every_shape_in_a_graph(family, graph_device, custom_ops_obey_the_tape, monkeypatch):
    backend = "triton" if graph_device.type == "cuda" else "native"
    if family == "constrained":
        config = LossConfig(backend, family, am_only_scale=0.1, fastemit=0.1, delay_penalty=0.1)
    else:
        config = LossConfig(backend)
        monkeypatch.setattr(joiner, "SMALL_JOINER", 30)  # the tokens in pieces, the durations whole

    def losses(*batch):
        head = DurationHead([0, 1, 3], batch[4][:3], batch[5][:3]) if family == "durations" else None
        simple, pruned, _ = transducer_losses(config, *batch, head)
        return simple, pruned + ctc_loss(batch[2].float().log_softmax(2), batch[6] % 6 + 1, *batch[7:9], backend)[0]

    def step(function, *batch):
        leaves = [x.detach().clone().requires_grad_() for x in batch[:6]]
        with torch.autocast(graph_device.type, torch.bfloat16):
            values = function(*(x.bfloat16() for x in leaves[:4]), *leaves[4:], *(x.clone() for x in batch[6:]))
        return tree_map(torch.Tensor.detach, with_gradients(leaves, *values))

    torch.compiler.reset()
    compiled = torch.compile(losses, fullgraph=True, dynamic=True, backend="aot_eager")
    graphed = Graphed(partial(step, compiled), graph_device)
    first, second = ([17, 8, 0], [10, 3, 0]), ([0, 17, 11], [10, 1, 6])
    for index, lengths in enumerate([first, first, second, ([2, 0], [2, 1]), ([4] * 5, [12, 4, 0, 1, 2])]):
        batch = [x.detach().to(graph_device) for x in (*make_batch(*lengths, seed=index), torch.tensor(index / 2))]
        with compiled_regions(), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual, expected = graphed(*batch), step(losses, *batch)
        close(actual[:2], expected[:2])
        close(actual[2][:2], expected[2][:2])  # the simple loss, whose gradients are float32 until the last step
        assert all((a - b).norm() <= 0.02 * b.norm() for a, b in zip(actual[2], expected[2]))


@pytest.mark.parametrize("regular", [True, False])
def test_the_lattice_op_keeps_what_it_promises_the_compiler(regular):
    arcs = torch.randn(2, 2, 5, 3).permute(0, 2, 3, 1).requires_grad_()
    arguments = arcs, torch.tensor([5, 3]), torch.tensor([2, 1]), regular, None, "native"
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(lattice, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("lengths", [([14, 0, 9, 2], [7, 0, 2, 10]), ([5, 3], [0, 0]), ([0, 1], [0, 9])])
def test_the_k2_backend_equals_the_native_one(kind, lengths, stand_in_k2):
    batch, scale = make_batch(*lengths), torch.tensor(0.5)
    settings = {"rnnt_type": kind, "prune_range": 3, "fastemit": 0.2, "delay_penalty": 0.04}
    native, adapted = (transducer_losses(LossConfig(name, **settings), *batch, scale) for name in ("native", "k2"))
    assert "asr_recipe.loss.k2_adapter" in sys.modules and torch.equal(native[2], adapted[2])
    close(with_gradients(batch, *adapted), with_gradients(batch, *native))


def test_a_missing_backend_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "k2", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="Install the wheel built for torch"):
        LossConfig(backend="k2")
    with pytest.raises(UserError, match="needs a CUDA device"):
        LossConfig(backend="triton")
    with pytest.raises(UserError, match="needs a CUDA device"):
        ctc_loss(torch.zeros(1, 2, 3), torch.tensor([[1]]), torch.tensor([2]), torch.tensor([1]), "triton")


@pytest.mark.parametrize(
    ("key", "value"),
    [("backend", "warp"), ("rnnt_type", "hat"), ("prune_range", 1), ("lm_only_scale", 1.0), ("fastemit", -0.1)],
)
def test_impossible_settings_name_their_key(key, value):
    with pytest.raises(UserError, match=f"loss.{key}={value}"):
        LossConfig(**{key: value})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("kind", TYPES)
def test_cuda_equals_the_cpu_without_a_sync(backend, kind, joiner_method):
    def run(batch, backend, scale):
        simple, pruned, _ = transducer_losses(LossConfig(backend, kind, fastemit=0.1), *batch, scale)
        return with_gradients(batch, simple, pruned + ctc_loss(batch[0].log_softmax(2), *batch[6:], backend)[0])

    batch = make_batch([131, 77, 0, 2], [67, 5, 0, 10], dtype=torch.float64)
    on_device, scale = [x.detach().cuda().requires_grad_(x.requires_grad) for x in batch], ONE.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(on_device, backend, scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, run(batch, "native", ONE), check_device=False)
