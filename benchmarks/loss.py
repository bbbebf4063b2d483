"""Time the trainer's transducer loss, forward and backward, beside k2 and torchaudio where they are installed.

python -m benchmarks.loss [--batches FILE --workload NAME] [--backend triton --compile --graph]

FILE maps workload names to batches, each a list of [frames, tokens]. The last line of output is JSON.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.compiling import compiled_regions, region
from asr_recipe.errors import UserError
from asr_recipe.graphs import Graphed
from asr_recipe.loss.training import LossConfig, transducer_losses

Shapes = list[list[int]]


def librispeech_like(batches: int) -> list[Shapes]:
    """30 unsorted utterances a batch, of 2 to 17 s, as [encoder frames, tokens]."""
    rng = random.Random(0)
    frames = [[int(rng.triangular(50, 425, 375)) for _ in range(30)] for _ in range(batches)]
    return [[[count, int(count * rng.uniform(0.15, 0.27))] for count in batch] for batch in frames]


def read_workload(path: Path, name: str) -> list[Shapes]:
    """Workloads named loss_* count encoder frames; the others count 10 ms frames."""
    workloads = json.loads(path.read_bytes())
    if name not in workloads:
        raise UserError(f"{path} has no workload {name}; it has {', '.join(workloads)}")
    if name.startswith("loss_"):
        return workloads[name]
    return [[[(frames - 7) // 4, tokens] for frames, tokens in batch] for batch in workloads[name]]


def random_inputs(shapes: Shapes, vocab_size: int, joiner_dim: int, device: torch.device) -> list[Tensor]:
    """The tensor arguments of `transducer_losses`, in the precision that the model gives them."""
    frame_lengths, token_lengths = torch.tensor(shapes, device=device).T.contiguous()
    frames, labels = map(max, zip(*shapes))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    sizes = [(len(shapes), length, width) for width in (vocab_size, joiner_dim) for length in (frames, labels + 1)]
    leaves = [torch.randn(size, dtype=dtype, device=device, requires_grad=True) for size in sizes]
    output = torch.nn.Linear(joiner_dim, vocab_size, device=device)
    tokens = torch.randint(1, vocab_size, (len(shapes), labels), device=device)
    return [*leaves, output.weight, output.bias, tokens, frame_lengths, token_lengths, torch.ones((), device=device)]


def pruned_loss(config: LossConfig, *inputs: Tensor) -> Tensor:
    simple, pruned, _ = transducer_losses(config, *inputs)
    return (config.simple_weight * simple + pruned).sum()


def torchaudio_loss(*inputs: Tensor) -> Tensor:
    """The full, unpruned loss of the same joiner."""
    from torchaudio.functional import rnnt_loss

    encoder, predictor, weight, bias = inputs[2:6]
    logits = F.linear((encoder[:, :, None] + predictor[:, None]).tanh(), weight, bias)
    return rnnt_loss(logits.float(), *(x.int() for x in inputs[6:9]), blank=0, reduction="sum")


def measure(
    loss: Callable[..., Tensor],
    batches: list[Shapes],
    make_inputs: Callable[..., list[Tensor]],
    device: torch.device,
    graph: bool = False,
) -> dict:
    """The median time after one warm-up step and, on a GPU, the peak memory above the inputs.

    With `graph` the time is that of a replay. As in training, the inputs and their gradients stay where they are.
    """
    torch.manual_seed(0)
    cuda, times, peaks, inputs = device.type == "cuda", [], [], []

    def step(number: int, latency_scale: Tensor) -> Tensor:  # the number gives each batch a graph of its own
        with torch.autocast(device.type, torch.bfloat16, enabled=cuda, cache_enabled=False):
            value = loss(*inputs, latency_scale)
        torch.autograd.grad(value, inputs[:6], allow_unused=True)
        return value.detach()

    run = Graphed(step, device) if graph else step
    for number, shapes in enumerate(batches[:1] + batches):
        *inputs, latency_scale = make_inputs(shapes)
        if cuda:
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        for _ in range(2 * graph):  # the rehearsal and the recording
            run(number, latency_scale)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        run(number, latency_scale)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
        if cuda:
            peaks.append(round((torch.cuda.max_memory_allocated() - held) / 1e9, 3))
    return {"ms_per_step": round(1000 * statistics.median(times[1:]), 2), "peak_gb": max(peaks[1:], default=None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=Path, help="without it, LibriSpeech-like shapes are made up")
    parser.add_argument("--workload", default="loss_30")
    parser.add_argument("--backend", default="native", choices=["native", "triton"])
    parser.add_argument("--compile", action="store_true", help="compile our loss, once for all shapes")
    parser.add_argument("--graph", action="store_true", help="replay our loss as a CUDA graph")
    parser.add_argument("--vocab-size", type=int, default=500)
    parser.add_argument("--joiner-dim", type=int, default=512)
    parser.add_argument("--max-utterances", type=int, help="use only the first so many of each batch")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.graph and not torch.cuda.is_available():
        parser.error("--graph needs a CUDA device")
    try:
        config = LossConfig(args.backend)
        batches = read_workload(args.batches, args.workload) if args.batches else librispeech_like(args.steps)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    batches = [shapes[: args.max_utterances] for shapes in batches[: args.steps]]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    make_inputs = partial(random_inputs, vocab_size=args.vocab_size, joiner_dim=args.joiner_dim, device=device)
    result = {"device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu", "backend": args.backend}
    result |= {"compile": args.compile, "graph": args.graph}
    with compiled_regions() if args.compile else nullcontext():
        result |= measure(partial(region(pruned_loss), config), batches, make_inputs, device, args.graph)
    for name, peer in {"k2": lambda *x: pruned_loss(LossConfig("k2"), *x), "torchaudio": torchaudio_loss}.items():
        try:
            result[name] = measure(peer, batches, make_inputs, device)
        except (ImportError, OSError, UserError, torch.OutOfMemoryError) as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
