"""The architecture of a model. The defaults are Zipformer-M."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asr_recipe.errors import require, require_positive
from asr_recipe.model.streaming import Chunking


class StackShape(NamedTuple):
    factor: int
    layers: int
    dim: int
    unmasked_dim: int
    feedforward_dim: int
    heads: int
    query_dim: int
    position_dim: int
    value_dim: int
    kernel: int


@dataclass
class ZipformerConfig:
    """Each list but the last has one entry for each stack, or a single entry that holds for all."""

    factors: list[int] = field(default_factory=lambda: [1, 2, 4, 8, 4, 2])  # a stack runs at 50 Hz / factor
    layers: list[int] = field(default_factory=lambda: [2, 2, 3, 4, 3, 2])
    dims: list[int] = field(default_factory=lambda: [192, 256, 384, 512, 384, 256])
    unmasked_dims: list[int] = field(default_factory=lambda: [192, 192, 256, 256, 256, 192])  # never dropped
    feedforward_dims: list[int] = field(default_factory=lambda: [512, 768, 1024, 1536, 1024, 768])
    heads: list[int] = field(default_factory=lambda: [4, 4, 4, 8, 4, 4])
    query_dims: list[int] = field(default_factory=lambda: [32])  # this and the next two are per head
    position_dims: list[int] = field(default_factory=lambda: [4])
    value_dims: list[int] = field(default_factory=lambda: [12])
    kernels: list[int] = field(default_factory=lambda: [31, 31, 15, 15, 15, 31])
    position_encoding_dim: int = 48
    front_end_channels: list[int] = field(default_factory=lambda: [8, 32, 128])

    def __post_init__(self) -> None:
        require(self.factors, "model.encoder.factors needs at least one stack")
        for name in _PER_STACK:
            values = getattr(self, name)
            require(
                len(values) in (1, len(self.factors)) and min(values) > 0,
                f"model.encoder.{name}={values} needs one value above 0, or one for each of {len(self.factors)} stacks",
            )
        require(
            all(kernel % 2 and kernel > 1 for kernel in self.kernels),
            f"model.encoder.kernels={self.kernels} must be odd and at least 3",
        )
        require(
            self.position_encoding_dim > 0 and self.position_encoding_dim % 2 == 0,
            f"model.encoder.position_encoding_dim={self.position_encoding_dim} must be even and above 0",
        )
        require(
            len(self.front_end_channels) == 3 and min(self.front_end_channels) > 0,
            f"model.encoder.front_end_channels={self.front_end_channels} needs three values above 0",
        )

    def stacks(self) -> list[StackShape]:
        columns = [getattr(self, name) for name in _PER_STACK]
        return [StackShape(*(column[i % len(column)] for column in columns)) for i in range(len(self.factors))]

    def kinds_of_layer(self) -> int:
        """Each is compiled apart."""
        return len({shape._replace(factor=0, layers=0, unmasked_dim=0) for shape in self.stacks()})

    @staticmethod
    def output_frames(feature_frames: Any) -> Any:
        """For an int, an array or a tensor; at most 0 for fewer than 9 feature frames."""
        return (feature_frames - 5) // 4

    def check_chunking(self, chunking: Chunking, streaming: bool = False) -> None:
        size, left, unit = chunking.size, chunking.left_context, math.lcm(2, *self.factors)
        require(
            size > 0 and size % unit == 0, f"chunk size {size} must be a positive multiple of {unit} for this model"
        )
        require(
            not streaming or (left > 0 and left % size == 0),
            f"left context {left} must be a positive multiple of chunk size {size}",
        )
        require(left > 0 or left == -1, f"left context {left} must be above 0, or -1 for unlimited")


_PER_STACK = (
    *("factors", "layers", "dims", "unmasked_dims", "feedforward_dims"),
    *("heads", "query_dims", "position_dims", "value_dims", "kernels"),
)


@dataclass
class ModelConfig:
    encoder: ZipformerConfig = field(default_factory=ZipformerConfig)
    causal: bool = False  # only a causal model can stream
    normalise_features: bool = False  # by the training set's mean and deviation, inside the model
    transducer: bool = True  # false leaves a CTC-only model
    ctc: bool = False  # the recipe sets this from loss.ctc_weight
    vocab_size: int = 500  # the recipe sets this from the tokenizer; blank included
    context_size: int = 2  # tokens that the predictor sees
    predictor_dim: int = 512
    joiner_dim: int = 512
    durations: list[int] = field(default_factory=list)  # such as [0,1,2,3,4]: the transducer also predicts these skips
    attention_decoder: bool = False  # the recipe sets this from loss.attention_weight; the rest are its sizes
    attention_layers: int = 6
    attention_dim: int = 512
    attention_heads: int = 8
    attention_head_dim: int = 64
    attention_feedforward_dim: int = 2048

    def __post_init__(self) -> None:
        require_positive("model", self, "vocab_size", "context_size", "predictor_dim", "joiner_dim")
        require(self.predictor_dim % 4 == 0, f"model.predictor_dim={self.predictor_dim} must be a multiple of 4")
        require(self.transducer or self.ctc, "model.transducer=false needs a CTC head: set loss.ctc_weight above 0")
        require_positive("model", self, "attention_layers", "attention_dim", "attention_heads", "attention_head_dim")
        require_positive("model", self, "attention_feedforward_dim")
        if durations := list(self.durations):
            require(self.transducer, "model.durations needs model.transducer=true")
            # With 0 and 1, every path of the simple loss is one of this model's too, so its band always has a path.
            require(
                durations[:2] == [0, 1] and durations == sorted(set(durations)),
                f"model.durations={durations} must start with 0,1 and rise, as in [0,1,2,3,4]",
            )
            require(
                self.ctc or not self.attention_decoder,
                "with model.durations, only a CTC head gives the attention decoder an n-best list to rescore: "
                "set loss.ctc_weight above 0",
            )
