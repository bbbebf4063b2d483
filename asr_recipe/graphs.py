"""CUDA graphs: a function's kernels are recorded once for each shape of its arguments, and replayed in one launch."""

import gc
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten


class Recorder:
    """All that touches CUDA. Its graphs share one pool of memory, so they must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def rehearse(self, function: Callable[[], Any]) -> Any:
        """Run on the recording stream: compilers and libraries cannot set themselves up during a recording."""
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            main.wait_stream(self._stream)

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Nothing runs yet. Returns the replay, and the outputs that each replay fills."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # to free an old graph now would spoil the recording
        try:
            # Only this thread is held to the rules of recording: the loader's and NCCL's go on using CUDA.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph.replay, function()
        finally:
            if collecting:
                gc.enable()


class Graphed:
    """`function`, run plainly on the first call with each signature, recorded on the second and replayed from then on.

    Arguments are tensors and hashable constants, in tuples, lists and dicts; the shapes and constants are the
    signature. The function must not read a device value, copy from the host, or change its arguments. Other tensors
    that it uses must stay in place, and its Python side effects are not replayed. Each signature keeps a graph.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._recorder = function, Recorder(device)
        self._rehearsed: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[list[Tensor], Callable[[], None], Any]] = {}
        self._buffers: dict[Hashable, Tensor] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        signature = structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        known = self._graphs.get(signature)
        if known is None:
            fixed = [self._buffer(place, x) if isinstance(x, Tensor) else x for place, x in enumerate(leaves)]
            inputs = [x for x in fixed if isinstance(x, Tensor)]
        else:
            inputs = known[0]
        torch._foreach_copy_(inputs, [x for x in leaves if isinstance(x, Tensor)])
        if known is None:

            def call() -> Any:
                return self._function(*tree_unflatten(fixed, structure))

            if signature not in self._rehearsed:
                outputs = self._recorder.rehearse(call)
                self._rehearsed.add(signature)
                return tree_map_only(Tensor, Tensor.clone, outputs)
            known = self._graphs[signature] = inputs, *self._recorder.record(call)
        _, replay, outputs = known
        replay()
        return tree_map_only(Tensor, Tensor.clone, outputs)  # the next replay of any graph may overwrite them

    def _buffer(self, place: int, like: Tensor) -> Tensor:
        """Signatures share their inputs' memory, where the sizes are within a factor of two."""
        bits = like.numel().bit_length()
        key = place, like.dtype, bits
        if key not in self._buffers:
            self._buffers[key] = like.new_empty(2**bits)
        return self._buffers[key][: like.numel()].view(like.shape)
