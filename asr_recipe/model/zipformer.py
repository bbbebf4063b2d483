"""The Zipformer encoder (Yao et al., arXiv:2310.11230): 100 Hz features to 25 Hz frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.errors import require
from asr_recipe.model.blocks import Downsample
from asr_recipe.model.config import ZipformerConfig
from asr_recipe.model.front_end import BANDS, MIN_FEATURE_FRAMES, REACH, FrontEnd
from asr_recipe.model.layer import Layer
from asr_recipe.model.regulariser import INFERENCE, Regulariser
from asr_recipe.model.stack import Stack
from asr_recipe.model.streaming import Caches, Chunking, State


class Zipformer(nn.Module):
    frame_seconds = 0.04
    output_frames = staticmethod(ZipformerConfig.output_frames)

    def __init__(self, config: ZipformerConfig, causal: bool) -> None:
        super().__init__()
        shapes = config.stacks()
        self.config, self.causal = config, causal
        self.dim = max(shape.dim for shape in shapes)
        self.front_end = FrontEnd(config.front_end_channels, shapes[0].dim)
        self.stacks = nn.ModuleList(
            Stack(shape, config.position_encoding_dim, causal, i, len(shapes)) for i, shape in enumerate(shapes)
        )
        self.downsample = Downsample(2)

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        chunking: Chunking | None = None,
        state: State | None = None,
        regulariser: Regulariser = INFERENCE,
    ) -> tuple[Tensor, Tensor]:
        """Features [B, T, 80] and their counts [B], to frames [B, T', dim] and theirs.

        An utterance's frames never depend on its padding. With `chunking` alone, masks limit the context. With a
        `state` too, the features are one full `window` of each stream, and the state is moved on.
        """
        if features.shape[1] < MIN_FEATURE_FRAMES:
            features = F.pad(features, (0, 0, 0, MIN_FEATURE_FRAMES - features.shape[1]))
        x, lengths = self.front_end(features, lengths, state, regulariser)
        channel_keep = (
            regulariser.survivors(0.125, len(x), 1, 2).to(x.dtype).cumprod(-1) if regulariser.active else None
        )
        widest = x[..., :0]
        for i, (stack, shape) in enumerate(zip(self.stacks, self.config.stacks())):
            x = x if x.shape[-1] == shape.dim else F.pad(x, (0, shape.dim - x.shape[-1]))  # it can also cut
            x = stack(x, lengths, chunking, Caches(state).within(str(i)), regulariser, channel_keep)
            # Each channel comes from the last stack that has it.
            widest = torch.cat([x, widest[..., shape.dim :]], dim=-1) if shape.dim < widest.shape[-1] else x
        if state is not None:
            state["frames_seen"] = state["frames_seen"] + lengths
        return self.downsample(widest, lengths)

    @staticmethod
    def window(chunking: Chunking) -> tuple[int, int]:
        """The feature frames that a streaming step reads, and how far it moves on."""
        return 2 * chunking.size + 13, 2 * chunking.size

    def initial_state(self, streams: int, chunking: Chunking) -> State:
        self.check_chunking(chunking, streaming=True)
        shapes: dict[str, tuple[int, ...]] = {}
        for i, stack in enumerate(self.stacks):
            assert isinstance(stack, Stack)
            for j, layer in enumerate(stack.layers):
                assert isinstance(layer, Layer)
                for name, shape in layer.cache_shapes(chunking.left_context // stack.shape.factor).items():
                    shapes[f"{i}.{j}.{name}"] = shape
        shapes["front_end"] = (REACH, BANDS, self.config.front_end_channels[-1])
        zeros = self.downsample.bias.new_zeros
        state = {name: zeros(streams, *shape) for name, shape in shapes.items()}
        return state | {"frames_seen": zeros(streams, dtype=torch.int64)}

    def check_chunking(self, chunking: Chunking, streaming: bool = False) -> None:
        require(self.causal, "this model is not causal, so it cannot stream; train one with model.causal=true")
        self.config.check_chunking(chunking, streaming)
