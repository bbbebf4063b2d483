"""The model's parts with the inputs, outputs, state layout and metadata that sherpa-onnx expects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.errors import require
from asr_recipe.features import NUM_BINS
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.front_end import MIN_FEATURE_FRAMES
from asr_recipe.model.streaming import Chunking

FRONT_END_CHANNELS = 128  # the runtime builds the front end's state this wide, whatever the model

Axes = dict[int, str]  # a tensor's axes of variable size
BATCH: Axes = {0: "N"}


class Graph(NamedTuple):
    """One ONNX file. The runtime binds tensors by position, and ends its process if it misses a metadata key."""

    function: Callable[..., Any]  # only ever traced, so sizes are tensors inside it
    example: tuple[Tensor, ...]
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    metadata: dict[str, object]


class Layout(NamedTuple):
    """How the runtime holds one entry of the encoder's state."""

    name: str
    batch_axis: int
    from_ours: Callable[[Tensor], Tensor]
    to_ours: Callable[[Tensor], Tensor]


def graphs(model: AsrModel, chunking: Chunking | None) -> dict[str, Graph]:
    """By file stem; streaming if there is a `chunking`."""
    config, result = model.config, {}

    def encoder(head: Callable[[Tensor], Tensor], output: str, offline_type: str) -> Graph:
        return _streaming(model, head, output, chunking) if chunking else _offline(model, head, output, offline_type)

    if config.transducer:
        result["encoder"] = encoder(model.joiner.encoder_proj, "encoder_out", "zipformer2")
        result["decoder"] = Graph(
            lambda contexts: model.joiner.predictor_proj(model.predictor(contexts))[:, 0],
            (torch.zeros(2, config.context_size, dtype=torch.int64),),
            {"y": BATCH},
            {"decoder_out": BATCH},
            {"context_size": config.context_size, "vocab_size": config.vocab_size},
        )
        result["joiner"] = Graph(
            # With a time axis the linear layer is a MatMul, which `quantise` looks for.
            lambda frames, predicted: model.joiner(frames[:, None], predicted[:, None])[:, 0],
            (torch.zeros(2, config.joiner_dim), torch.ones(2, config.joiner_dim)),
            {"encoder_out": BATCH, "decoder_out": BATCH},
            {"logit": BATCH},
            {"joiner_dim": config.joiner_dim},
        )
    if config.ctc:
        result["ctc"] = encoder(model.ctc_log_probs, "log_probs", "zipformer2_ctc")
    return result


def _offline(model: AsrModel, head: Callable[[Tensor], Tensor], output: str, model_type: str) -> Graph:
    def encode(features: Any, lengths: Tensor) -> tuple[Tensor, Tensor]:
        # The encoder pads a very short input under an `if`, which tracing loses.
        features = F.pad(features, (0, 0, 0, (MIN_FEATURE_FRAMES - features.shape[1]).clamp(min=0)))
        frames, lengths = model.encode(features, lengths)
        return head(frames), lengths

    return Graph(
        encode,
        (torch.zeros(2, 100, NUM_BINS), torch.tensor([100, 90])),
        {"x": BATCH | {1: "T"}, "x_lens": BATCH},
        {output: BATCH | {1: "T_out"}, f"{output}_lens": BATCH},
        {"model_type": model_type},
    )


def _streaming(model: AsrModel, head: Callable[[Tensor], Tensor], output: str, chunking: Chunking) -> Graph:
    start = model.encoder.initial_state(2, chunking)
    layouts = _state_layouts(model, list(start))
    window, shift = model.encoder.window(chunking)

    def step(features: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        state = {key: layout.to_ours(value) for (key, layout), value in zip(layouts.items(), states)}
        frames, _ = model.encode(features, torch.full_like(state["frames_seen"], window), chunking, state)
        return head(frames), *(layout.from_ours(state[key]) for key, layout in layouts.items())

    stacks = model.config.encoder.stacks()
    per_stack = {
        "num_encoder_layers": [stack.layers for stack in stacks],
        "encoder_dims": [stack.dim for stack in stacks],
        "cnn_module_kernels": [stack.kernel for stack in stacks],
        "num_heads": [stack.heads for stack in stacks],
        "query_head_dims": [stack.query_dim for stack in stacks],
        "value_head_dims": [stack.value_dim for stack in stacks],
        "left_context_len": [chunking.left_context // stack.factor for stack in stacks],
    }
    axes = {layout.name: {layout.batch_axis: "N"} for layout in layouts.values()}
    return Graph(
        step,
        (torch.zeros(2, window, NUM_BINS), *(layout.from_ours(start[key]) for key, layout in layouts.items())),
        {"x": BATCH} | axes,
        {output: BATCH} | {f"new_{name}": value for name, value in axes.items()},
        {"model_type": "zipformer2", "T": window, "decode_chunk_len": shift}
        | {key: ",".join(map(str, values)) for key, values in per_stack.items()},
    )


def _state_layouts(model: AsrModel, keys: list[str]) -> dict[str, Layout]:
    """For each key of our state, in the runtime's order: six for each layer, the front end, then the frame count."""
    width = model.config.encoder.front_end_channels[-1]
    require(
        width <= FRONT_END_CHANNELS,
        f"sherpa-onnx cannot stream a front end of {width} channels (model.encoder.front_end_channels): "
        f"its state has room for {FRONT_END_CHANNELS}",
    )
    rows_first = 1, lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)
    rows_last = 0, lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2)
    per_layer = {
        "attention_weights.key": Layout("cached_key", *rows_first),
        "nonlinear_attention.value": Layout("cached_nonlin_attn", 1, lambda x: x[None], lambda x: x.squeeze(0)),
        "attention1.value": Layout("cached_val1", *rows_first),
        "attention2.value": Layout("cached_val2", *rows_first),
        "convolution1.input": Layout("cached_conv1", *rows_last),
        "convolution2.input": Layout("cached_conv2", *rows_last),
    }
    layers = [key.removesuffix("attention_weights.key") for key in keys if key.endswith("attention_weights.key")]
    layouts = {
        layer + cache: layout._replace(name=f"{layout.name}_{i}")
        for i, layer in enumerate(layers)
        for cache, layout in per_layer.items()
    }
    layouts["front_end"] = Layout(
        "embed_states",
        0,
        lambda x: F.pad(x, (0, FRONT_END_CHANNELS - width)).permute(0, 3, 1, 2),
        lambda x: x[:, :width].permute(0, 2, 3, 1),
    )
    layouts["frames_seen"] = Layout("processed_lens", 0, lambda x: x, lambda x: x)
    return layouts
