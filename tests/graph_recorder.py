"""A stand-in for CUDA's graph recorder, so that code written for graphs is held to their rules on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero, aten._unique2}


class Tape(TorchDispatchMode):
    """Notes each operation with the very tensors that it used. A replay runs no Python of the function's."""

    def __init__(self):
        super().__init__()
        self.operations, self.fresh = [], True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with self:  # in inference mode `reshape`, `to` and `item` arrive whole, and would pass for harmless
            if (result := operation.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        assert operation.overloadpacket not in WAITS, f"{operation} reads a device value"
        assert operation is not aten.lift_fresh.default or args[0].ndim == 0, "a tensor is copied from the host"
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.operations.append((operation, *_pinned((args, kwargs or {}, result))))
        return result

    def replay(self):
        if self.fresh:  # unlike CUDA, recording has run the function already
            self.fresh = False
            return
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs))):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


def _pinned(values):
    """Aliases that keep their shapes, whatever happens to the originals."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class TapeRecorder:
    def __init__(self, device):
        pass

    def rehearse(self, function):
        return function()

    def record(self, function):
        with Tape() as tape:
            outputs = function()
        return tape.replay, outputs
