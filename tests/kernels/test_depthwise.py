"""The Triton depthwise convolution against the plain one, and that against PyTorch's, chunk by chunk."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from asr_recipe.graphs import Graphed
from asr_recipe.kernels.depthwise import depthwise_conv
from tests.kernels.results import output_and_gradients

results = partial(output_and_gradients, leaves=3)

# x's shape, kernel, padding, chunk, dtype
CASES = [
    ((2, 1, 1, 3), (5, 1), (2, 2), None, torch.float32),
    ((1, 13, 1, 5), (31, 1), (15, 15), None, torch.float32),
    ((2, 17, 1, 70), (4, 1), (3, 0), None, torch.float16),
    ((1, 19, 1, 37), (7, 1), (3, 3), torch.tensor(4), torch.bfloat16),
    ((1, 21, 1, 6), (8, 1), (0, 0), None, torch.float32),
    ((1, 9, 5, 33), (3, 3), (1, 1), None, torch.float32),
    ((1, 19, 9, 3), (7, 7), (3, 3), None, torch.float32),
    ((1, 23, 1, 6), (7, 1), (3, 3), 6, torch.float32),
    ((1, 35, 1, 6), (5, 1), (2, 2), torch.tensor(20), torch.float32),
    ((2, 11, 1, 6), (5, 1), (2, 2), torch.tensor(2**40), torch.float32),
]
LARGE = [
    ((9, 701, 1, 192), (31, 1), (15, 15), None, torch.bfloat16),
    ((9, 351, 1, 96), (16, 1), (15, 0), None, torch.bfloat16),
    ((67, 89, 1, 768), (15, 1), (7, 7), torch.tensor(2), torch.bfloat16),
    ((5, 703, 19, 128), (7, 7), (3, 3), None, torch.bfloat16),
]


def make_inputs(shape, kernel, padding, chunk, dtype, device="cpu"):
    torch.manual_seed(shape[1])
    x = F.pad(torch.randn(shape), (0, 0, 0, 0, 0, 0, 1, 1), value=torch.nan).to(device, dtype)[1:-1]  # for stray reads
    leaves = x, torch.randn(shape[3], 1, *kernel).to(device), torch.randn(shape[3]).to(device)
    return *(x.requires_grad_() for x in leaves), padding, chunk.to(device) if torch.is_tensor(chunk) else chunk


def assert_equals_plain(function, inputs):
    exact = [x.detach().double().requires_grad_() for x in inputs[:3]]
    for got, expected in zip(results(function, inputs, True), results(depthwise_conv, (*exact, *inputs[3:]), False)):
        tolerance = max(1e-5, torch.finfo(got.dtype).eps)
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("chunk", [1, 4, 50, torch.tensor(1), torch.tensor(4), torch.tensor(50)], ids=repr)
def test_plain_convolves_each_chunk_alone(chunk):
    def one_by_one(x, weight, bias, padding, chunk):
        parts = x[:, :, 0].mT.split(int(chunk), -1)
        return torch.cat([F.conv1d(part, weight[..., 0], bias, padding=3, groups=5) for part in parts], -1).mT[
            :, :, None
        ]

    inputs = make_inputs((2, 11, 1, 5), (7, 1), (3, 3), chunk, torch.float32)
    torch.testing.assert_close(results(depthwise_conv, inputs, False), results(one_by_one, inputs, False))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_plain(kernel_device, case):
    assert_equals_plain(depthwise_conv, make_inputs(*case, kernel_device))


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_equals_plain_at_full_size(case):
    assert_equals_plain(depthwise_conv, make_inputs(*case, "cuda"))


def test_programs_that_sum_several_tiles(kernel_device, monkeypatch):
    monkeypatch.setattr("asr_recipe.kernels.depthwise_triton.PARTIAL_SUMS", 3 * 64 * 4)
    assert_equals_plain(depthwise_conv, make_inputs((2, 19, 1, 4), (3, 1), (1, 1), None, torch.float32, kernel_device))


@pytest.mark.parametrize("triton", [False, True])
def test_autocast_lowers_the_output_but_not_the_parameters(kernel_device, triton):
    inputs = make_inputs((1, 5, 1, 4), (3, 1), (1, 1), torch.tensor(2), torch.float32, kernel_device)
    with torch.autocast(kernel_device.type, torch.float16):
        assert [x.dtype for x in results(depthwise_conv, inputs, triton)] == [torch.float16] + [torch.float32] * 3


def test_one_compiled_graph_serves_every_length_and_chunk(kernel_device):
    backend = "inductor" if kernel_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(depthwise_conv, backend=backend, fullgraph=True, dynamic=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for frames, chunk in (7, 4), (16, 99):
            case = (2, frames, 1, 6), (3, 1), (1, 1), torch.tensor(chunk), torch.float32
            assert_equals_plain(compiled, make_inputs(*case, kernel_device))


def test_one_recorded_graph_serves_every_chunk(graph_device, request):
    if graph_device.type == "cpu":
        request.getfixturevalue("interpreter")
    x, weight, bias, padding, _ = make_inputs((1, 7, 1, 4), (3, 1), (1, 1), None, torch.float32, graph_device)
    graphed = Graphed(lambda chunk: results(depthwise_conv, (x, weight, bias, padding, chunk), True), graph_device)
    for chunk in 99, 4, 5:
        expected = [y.detach() for y in results(depthwise_conv, (x, weight, bias, padding, chunk), False)]
        torch.testing.assert_close(graphed(torch.tensor(chunk, device=graph_device)), expected, rtol=1e-5, atol=1e-5)


def test_operator_is_registered_correctly(kernel_device):
    from asr_recipe.kernels.depthwise_triton import convolve

    torch.manual_seed(0)
    x, taps, bias = (torch.randn(shape, device=kernel_device) for shape in [(1, 5, 4, 2), (1, 4, 3), (4,)])
    leaves = (leaf.requires_grad_() for leaf in (x.mT, taps.mT, bias))
    assert set(torch.library.opcheck(convolve, (*leaves, None, 2, 0)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("bands", "kernel", "chunk"), [(19, (7, 7), None), (1, (7, 1), 4)])
def test_compiles_once_for_all_sizes(compiled_kernels, bands, kernel, chunk):
    for batch, frames in (2, 21), (1, 16), (16, 1):
        results(depthwise_conv, make_inputs((batch, frames, bands, 64), kernel, (3, 3), chunk, torch.bfloat16), True)
    assert len({kernel.hash for kernel in compiled_kernels}) == 2
