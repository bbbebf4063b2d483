"""Time the trainer's own step: forward, backward, ScaledAdam and averaging, late in a run, without data loading.

    python -m benchmarks.train_step [--batches FILE --workload NAME] --model m [key=value ...]

FILE maps workload names to batches, each a list of [frames, tokens]. The last line of output is JSON.
"""

import argparse
import json
import random
import resource
import sys
import time
from pathlib import Path

from asr_recipe.host import share_cores_politely

share_cores_politely()  # as the command does

import torch

from asr_recipe.config import load_config, parse_overrides
from asr_recipe.data.feeding.plan import Shape
from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.regulariser import RHYTHM
from asr_recipe.train.average import RunningMean
from asr_recipe.train.checkpoints import Progress
from asr_recipe.train.objective import Inputs
from asr_recipe.train.schedule import ScheduleValues
from asr_recipe.train.step import TrainStep
from asr_recipe.train.world import World, choose_device

LATE_IN_TRAINING = ScheduleValues(lr=0.005, regulariser_count=100_000, warmth=1, latency_scale=1)


def librispeech_like(batches: int, seconds: float) -> list[list[list[int]]]:
    """Bucketed batches of utterances of 2 to 17 s."""
    rng, workload = random.Random(0), []
    for _ in range(batches):
        longest = int(rng.triangular(200, 1700, 1500))
        frames = [int(longest * rng.uniform(0.96, 1)) for _ in range(int(seconds * FRAMES_PER_SECOND / longest))]
        workload.append([[count, int(count * rng.uniform(0.04, 0.06))] for count in frames])
    return workload


def random_inputs(shapes: list[list[int]], vocab_size: int, device: torch.device) -> Inputs:
    lengths, token_lengths = torch.tensor(shapes, device=device).T.contiguous()
    frames, tokens = map(max, zip(*shapes))
    features = torch.randn(len(shapes), frames, NUM_BINS, device=device)
    return Inputs(features, lengths, torch.randint(1, vocab_size, (len(shapes), tokens), device=device), token_lengths)


def matmul_gflops() -> float:
    """A yardstick of the CPU: a float32 product of two 2048 x 2048 matrices."""
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(5):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="settings of the recipe, such as model.causal=true")
    parser.add_argument("--batches", type=Path)
    parser.add_argument("--workload", default="librispeech_1000s")
    parser.add_argument("--model", default="m")
    parser.add_argument("--vocab-size", type=int, help="default: 2002 for mandarin_* workloads, else 500")
    parser.add_argument("--max-utterances", type=int, help="use only the first ones of each batch")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    config = load_config({"recipe": "librispeech", "model": args.model} | parse_overrides(args.overrides))
    config.model.vocab_size = args.vocab_size or (2002 if args.workload.startswith("mandarin") else 500)
    workload = json.loads(args.batches.read_bytes())[args.workload] if args.batches else librispeech_like(30, 1000)
    workload = [workload[i % len(workload)][: args.max_utterances] for i in range(args.steps)]
    device = choose_device(config.train.device)
    torch.manual_seed(0)
    step = TrainStep(AsrModel(config.model), config.loss, config.train, World(device), bool(config.train.compile))
    mean, progress = (
        RunningMean(step.flat, Path(), writes=False),
        Progress(planned_steps=10**9, batches_per_epoch=10**6),
    )
    batches = [random_inputs(shapes, config.model.vocab_size, device) for shapes in workload]
    start = time.perf_counter()
    step.prepare([Shape(len(shapes), *map(max, zip(*shapes))) for shapes in workload])
    preparing = time.perf_counter() - start

    def timed_pass(inputs: list[Inputs]) -> float:
        start = time.perf_counter()
        for batch in inputs:
            step(progress.step, LATE_IN_TRAINING, [(progress.step, batch)])
            progress.step += 1
            mean.update(progress)
        assert step.optimiser.steps.item() == progress.step or step.precision == torch.float16  # waits for the device
        return time.perf_counter() - start

    # On a GPU, each batch meets each place in the regularisers' rhythm before the timing.
    timed_pass([batch for batch in batches for _ in range(RHYTHM)] if device.type == "cuda" else batches[:RHYTHM])
    seconds = timed_pass(batches)
    audio_seconds = sum(frames for shapes in workload for frames, _ in shapes) / FRAMES_PER_SECOND
    result = {"ms_per_step": 1000 * seconds / args.steps, "audio_s_per_s": audio_seconds / seconds}
    result["prepare_s"] = preparing
    if device.type == "cuda":
        result["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        result["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9  # with the gaps in the graphs' pool
    else:
        result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e9 if sys.platform == "darwin" else 1e6
        )
        result["matmul_gflops"] = matmul_gflops()
    where = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "precision": str(step.precision),
    }
    print(json.dumps({name: round(value, 2) for name, value in result.items()} | where))


if __name__ == "__main__":
    main()
