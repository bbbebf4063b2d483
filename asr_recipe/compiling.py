"""torch.compile by regions: a layer is compiled once, for any batch size and length, and serves all its like."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_OPTIONS: dict[str, Any] = {"layout_optimization": False}  # convolutions are channels-last already
if torch.__version__ < "2.13":  # its compiler fails on the losses with these: the first on a GPU, the second on a CPU
    _OPTIONS |= {"triton.coalesce_tiling_analysis": False, "assert_indirect_indexing": False}
_active = ContextVar("compiled_regions", default=False)


def region(function: Callable[P, T]) -> Callable[P, T]:
    """Runs compiled within `compiled_regions`, and as it is everywhere else."""
    compiled = cache(lambda: torch.compile(function, dynamic=True, fullgraph=True, options=_OPTIONS))

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        plain = torch.compiler.is_compiling() or not _active.get()
        return (function if plain else compiled())(*arguments, **keywords)

    return call


@contextmanager
def compiled_regions(learn: bool = True) -> Iterator[None]:
    """Without `learn`, a call that no compiled code fits runs plainly instead of stopping to compile."""
    import torch._dynamo  # takes a second
    import torch._functorch.config
    import torch.fx.experimental._config

    token = _active.set(True)
    try:
        with (
            torch._dynamo.config.patch(specialize_float=True, recompile_limit=64),
            torch._functorch.config.patch(backward_pass_autocast="off"),  # as it is without compiling
            # Otherwise the cache passes over every layer, and a restart traces their gradients again.
            torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
            torch.compiler.config.patch(cache_key_tag=_operators_digest()),  # type: ignore[attr-defined]
            # Sizes that happen to be equal in the first batch must not be taken as always equal.
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch.compiler.set_stance("default" if learn else "eager_on_recompile"),
        ):
            yield
    finally:
        _active.reset(token)


@cache
def _operators_digest() -> str:
    """PyTorch's cache knows a custom operator by its name alone, and would keep an outdated gradient of it."""
    files = sorted(file for folder in ("kernels", "loss") for file in Path(__file__).with_name(folder).glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
