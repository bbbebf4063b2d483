"""Settings of the training run."""

from dataclasses import dataclass, field

from asr_recipe.data.feeding.augment import AugmentConfig
from asr_recipe.data.feeding.training_set import LoaderConfig
from asr_recipe.errors import require, require_choice, require_positive
from asr_recipe.loss.training import LossConfig
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.streaming import Chunking
from asr_recipe.train.schedule import ScheduleConfig


@dataclass
class TrainConfig:
    epochs: float = 30  # the planned length; an epoch is one pass at each speed
    max_steps: int | None = None  # the planned length in steps, instead
    stop_at: int | None = None  # pause at this step; the plan stays
    step_seconds: float = 4000  # audio in one optimiser step, padding included, over all processes
    batch_seconds: float | None = None  # the most that one process takes at once; null fits it to memory
    chunk_sizes: list[int] = field(default_factory=lambda: [16, 32, 64, -1])  # a causal model draws one per batch
    left_contexts: list[int] = field(default_factory=lambda: [64, 128, 256, -1])
    optimiser: str = "scaled_adam"  # icefall's; or muon, which learns a small corpus in fewer steps
    regularise: bool = True  # false turns off the model's dropout, skipping and constraints
    device: str = "auto"  # cpu or cuda
    precision: str = "auto"  # bfloat16 where it is faster; else float32 on a CPU, and scaled float16 on a GPU
    compile: bool | None = None  # torch.compile; null is on a CPU if the plan is long enough to repay it
    graphs: bool = False  # replay each batch shape as a CUDA graph; has not run on a GPU
    kernels: bool = False  # Triton kernels for attention and depthwise convolution; have not run on a GPU
    log_every: int = 50  # steps
    validate_every: int | None = None  # steps; null is five times in the run, and at least every 3000 steps
    checkpoint_every: int | None = None  # steps; null is every ten minutes
    keep_checkpoints: int = 3
    timeout_seconds: float = 900  # how long a process waits for the others before it ends the job

    def __post_init__(self) -> None:
        require_positive("train", self, "epochs", "max_steps", "stop_at", "step_seconds", "batch_seconds")
        require_positive("train", self, "log_every", "validate_every", "checkpoint_every", "keep_checkpoints")
        require_positive("train", self, "timeout_seconds")
        require_choice("train.optimiser", self.optimiser, ("scaled_adam", "muon"))
        require_choice("train.device", self.device, ("auto", "cpu", "cuda"))
        require_choice("train.precision", self.precision, ("auto", "float32", "bfloat16", "float16"))
        require(self.chunk_sizes and self.left_contexts, "train.chunk_sizes and train.left_contexts cannot be empty")

    def chunkings(self) -> list[Chunking | None]:
        """Equally likely choices; None is full context."""
        return [
            None if size == -1 else Chunking(size, left) for size in self.chunk_sizes for left in self.left_contexts
        ]


@dataclass
class FinetuneConfig:
    model: str | None = None  # a model folder to start from
    freeze: list[str] = field(default_factory=list)  # parts that stay as they are, such as encoder.front_end

    def __post_init__(self) -> None:
        require(self.model or not self.freeze, "finetune.freeze needs finetune.model, a model folder to start from")


@dataclass
class TrainingSettings:
    """The groups of the recipe's config that training reads."""

    seed: int = 42
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    data: LoaderConfig = field(default_factory=LoaderConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed={self.seed} must be from 0 to {2**31 - 1}")
        require(
            self.model.ctc == (self.loss.ctc_weight > 0),
            "model.ctc follows loss.ctc_weight: set that above 0 for a CTC head, or to 0 for none",
        )
        require(
            self.model.attention_decoder == (self.loss.attention_weight > 0),
            "model.attention_decoder follows loss.attention_weight: set that above 0 for a decoder, or to 0 for none",
        )
        loss = self.loss
        require(not (self.train.graphs and loss.backend == "k2"), "train.graphs cannot record loss.backend=k2")
        require(
            not self.model.durations
            or (loss.backend != "k2" and loss.rnnt_type == "regular" and not loss.fastemit and not loss.delay_penalty),
            "model.durations has a lattice of its own, which cannot take loss.backend=k2, another loss.rnnt_type, "
            "loss.fastemit or loss.delay_penalty",
        )
        if self.model.causal:
            for chunking in filter(None, self.train.chunkings()):
                self.model.encoder.check_chunking(chunking)
