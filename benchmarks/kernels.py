"""Time the encoder's Triton kernels against their compiled plain twins, at Zipformer-M's shapes in bfloat16.

python -m benchmarks.kernels [--causal] [--batch 68 --frames 700]

Each figure is forward plus backward, replayed as a CUDA graph. The last line of output is JSON, with the sums over
the whole encoder.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from asr_recipe.graphs import Recorder
from asr_recipe.kernels import triton_kernels
from asr_recipe.kernels.attention import attend, attention_weights
from asr_recipe.kernels.depthwise import depthwise_conv
from asr_recipe.model.config import ZipformerConfig

REPLAYS = 30


def attention(projection: Tensor, position_key: Tensor, values: Tensor, wide: Tensor, forbidden: Tensor) -> Tensor:
    """With a layer's three uses of the weights, whose speed depends on how the weights are laid out."""
    heads = position_key.shape[1]
    parts = [x.unflatten(2, (heads, -1)) for x in projection.split([32 * heads, 32 * heads, 4 * heads], -1)]
    weights = attention_weights(*parts, position_key, forbidden)
    twice = attend(weights, attend(weights, values))
    return torch.cat([attend(weights[:, 0], wide), twice.transpose(1, 2).flatten(2)], -1)


def cases(batch: int, frames: int, causal: bool) -> Iterator[tuple[str, int, Callable[..., Tensor], tuple]]:
    """A name, how often a step needs it, the function and its arguments."""

    def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    def convolution(shape: tuple[int, ...], *kernel: int) -> tuple[Tensor, ...]:
        return leaf(*shape), leaf(shape[3], 1, *kernel, dtype=torch.float32), leaf(shape[3], dtype=torch.float32)

    yield "front_end", 1, depthwise_conv, (*convolution((batch, frames, 19, 128), 7, 7), (3, 3))
    for stack in ZipformerConfig().stacks():
        count, heads, reach = -(-frames // stack.factor), stack.heads, stack.kernel // 2
        leaves = leaf(batch, count, 68 * heads), leaf(2 * count, heads, 4), leaf(batch, heads, count, stack.value_dim)
        forbidden = torch.rand(batch, 1, count if causal else 1, count) < 0.1
        yield "attention", stack.layers, attention, (*leaves, leaf(batch, count, 3 * stack.dim // 4), forbidden)
        shape, chunk = (batch, count, 1, stack.dim), torch.tensor(32 // stack.factor) if causal else None
        yield (
            "depthwise",
            2 * stack.layers,
            depthwise_conv,
            (*convolution(shape, stack.kernel, 1), (reach, reach), chunk),
        )
        if causal:
            yield "causal_half", 2 * stack.layers, depthwise_conv, (*convolution(shape, reach + 1, 1), (reach, 0))


def milliseconds(function: Callable[..., Tensor], arguments: tuple) -> float:
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]

    def step() -> tuple[Tensor, ...]:
        with torch.autocast(leaves[0].device.type, torch.bfloat16, cache_enabled=False):
            output = function(*arguments)
        return torch.autograd.grad(output, leaves, output.detach())

    recorder = Recorder(leaves[0].device)
    recorder.rehearse(step)
    replay, _ = recorder.record(step)
    replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPLAYS):
        replay()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / REPLAYS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--batch", type=int, default=68)
    parser.add_argument("--frames", type=int, default=700, help="at 50 Hz")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")

    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64
    with torch.device("cuda"):
        prepared = list(cases(args.batch, args.frames, args.causal))
    totals: Counter[str] = Counter()
    for name, uses, function, arguments in prepared:
        for x in arguments[1:3] if function is depthwise_conv else ():
            torch._dynamo.mark_static(x)  # as a module's parameters are
        for twin in "plain", "triton":
            with triton_kernels(twin == "triton"):
                taken = milliseconds(torch.compile(function, fullgraph=True, dynamic=True), arguments)
            totals[f"{name}_{twin}_ms"] += uses * taken
            print(f"{name:12}{twin:8}{tuple(arguments[0].shape)!s:22}{uses} x {taken:.3f} ms", flush=True)
    print(json.dumps({"device": torch.cuda.get_device_name()} | {key: round(ms, 2) for key, ms in totals.items()}))


if __name__ == "__main__":
    main()
