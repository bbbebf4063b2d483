"""The Triton sweep against the plain one. Triton picks its interpreter on import, so that check is a subprocess."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from asr_recipe.kernels import trellis
from asr_recipe.loss import lattice

triton = pytest.importorskip("triton")
from asr_recipe.kernels import trellis_triton  # noqa: E402

SHAPES = [(3, 13, 7, 2), (2, 1, 1, 2), (2, 3, 1, 3), (2, 11, 9, 3), (1, 5, 32, 2), (1, 21, 35, 3)]


def nan_filled(like, *shape, new_empty=torch.Tensor.new_empty, **options):
    buffer = new_empty(like, *shape, **options)
    return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer


def check_against_plain(device, shapes):
    for index, shape in enumerate(shapes):
        torch.manual_seed(index)
        batch, steps, states, moves = shape
        # The arcs lie between NaNs, and results go into NaNs: a stray read or a missed write shows.
        arcs = torch.full((batch + 2, *shape[1:]), torch.nan, dtype=[torch.float32, torch.float64][index % 2])
        arcs[1:-1] = torch.randn(shape).masked_fill(torch.rand(shape) < 0.1, -torch.inf)
        arcs = arcs.to(device)[1:-1].requires_grad_()
        last_state = torch.randint(min(steps, states), (batch,), device=device)
        frames = torch.randint(steps // 2, steps + 1, (batch,), device=device)

        results = []
        for sweep in (trellis_triton.sweep, trellis.sweep):
            with (
                mock.patch.object(torch.Tensor, "new_empty", nan_filled),
                mock.patch.object(lattice, "_sweep", lambda arcs, last, _, sweep=sweep: sweep(arcs, last)),
            ):
                total, _ = lattice.lattice(arcs, frames, last_state, moves == 2, None, "")
                results.append((sweep(arcs.detach(), last_state), total, torch.autograd.grad(total.sum(), arcs)))
        torch.testing.assert_close(*results, atol=2e-4, rtol=1e-5)


def test_equals_plain_under_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.gpu
def test_equals_plain_on_a_gpu():
    check_against_plain("cuda", [*SHAPES, (5, 301, 131, 2), (3, 401, 601, 3), (2, 77, 1025, 3)])


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "moves", "block", "warps"), [("fp32", 2, 128, 1), ("fp64", 3, 512, 4)])
def test_compiles(capability, dtype, moves, block, warps):
    signature = {"arcs": f"*{dtype}", "last_state": "*i64", "scores": f"*{dtype}", "steps": "i32", "states": "i32"}
    constants = {"MOVES": moves, "BLOCK": block}
    source = triton.compiler.ASTSource(
        trellis_triton.sweep_kernel, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    kernel = triton.compile(source, target, {"num_warps": warps})
    assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]


if __name__ == "__main__":
    check_against_plain("cpu", SHAPES)
