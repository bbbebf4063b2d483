"""Triton without a GPU: its interpreter, and its compiler for real targets, both within this process."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch


@pytest.fixture
def interpreter(monkeypatch):
    """Kernels run on CPU tensors."""
    triton, ml_dtypes = pytest.importorskip("triton"), pytest.importorskip("ml_dtypes")
    from triton.runtime import interpreter

    interpreted = functools.cache(interpreter.InterpretedFunction)
    patch_tensor, splat = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat
    numpy_type = interpreter._get_np_dtype

    def patch_tensor_and_range(tensor, scope):  # Triton 3.6 fails on `range` with a run-time bound
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def splat_and_keep_type(builder, result_type, scalar):  # a broadcast comparison takes its operands' type
        return splat(builder, result_type, interpreter.TensorHandle(scalar.data, result_type.scalar))

    def numpy_type_with_bfloat16(dtype):  # it would do the arithmetic on the bits, as integers
        return np.dtype(ml_dtypes.bfloat16) if dtype.scalar == triton.language.bfloat16 else numpy_type(dtype)

    def rounded(data, source, target, mode):
        return data.astype(numpy_type_with_bfloat16(target))

    def run(kernel, *args, **options):
        standard_library = interpreter._patch_lang(triton.language.sum.fn)
        try:
            interpreted(kernel.fn).run(*args, **options)
        finally:
            standard_library.restore()

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_range)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_and_keep_type)
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_type_with_bfloat16)
    monkeypatch.setattr(interpreter, "_convert_float", rounded)
    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(triton.JITFunction, "__call__", lambda f, *args, **kw: interpreted(f.fn).rewrite()(*args, **kw))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """A device on which kernels run: a CPU with the interpreter, and a GPU. New buffers hold NaNs on both."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.use_deterministic_algorithms(True, warn_only=True)  # this is what fills the buffers
    yield torch.device(request.param)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled_kernels(request, monkeypatch):
    """A launch on CPU tensors runs nothing, but compiles as it would for that GPU and adds the result to this list."""
    triton = pytest.importorskip("triton")
    target = triton.backends.compiler.GPUTarget("cuda", request.param, 32)
    gpu = SimpleNamespace(
        get_current_device=lambda: target.arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        kernels.append(run(kernel, *args, **options | {"warmup": True}))
        assert f"sm_{target.arch}" in kernels[-1].asm["ptx"] and kernels[-1].asm["cubin"]

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels
