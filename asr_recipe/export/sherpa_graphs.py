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
from asr_recipe.model.streaming import Chunking, State

FRONT_END_CHANNELS = 128  # the runtime builds the front end's state this wide, whatever the model

Axes = dict[int, str]  # a tensor's axes of variable size
BATCH: Axes = {0: "N"}
Head = Callable[[Tensor], Tensor]
HEAD_OUTPUTS = {"encoder": "encoder_out", "ctc": "log_probs"}  # by file stem


class Graph(NamedTuple):
    """The runtime binds tensors by position, and ends its process if it misses a metadata key."""

    function: Callable[..., Any]  # only ever traced, so sizes are tensors inside it
    example: tuple[Tensor, ...]
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    files: dict[str, dict[str, object]]  # the stems of the files made from this graph, with their metadata


class Layout(NamedTuple):
    """How the runtime holds one entry of the encoder's state."""

    name: str
    batch_axis: int
    from_ours: Callable[[Tensor], Tensor]
    to_ours: Callable[[Tensor], Tensor]


def heads(model: AsrModel) -> dict[str, Head]:
    """What follows the encoder in each file that has one. The joiner's projections live outside the joiner's file."""
    transducer: dict[str, Head] = {"encoder": model.joiner.encoder_proj} if model.config.transducer else {}
    return transducer | ({"ctc": model.ctc_log_probs} if model.config.ctc else {})


def graphs(model: AsrModel, chunking: Chunking | None) -> list[Graph]:
    """Streaming if there is a `chunking`. The encoder is traced once, with the outputs of all its heads."""
    config, encoder = model.config, _streaming(model, chunking) if chunking else _offline(model)
    if not config.transducer:
        return [encoder]
    decoder = Graph(
        lambda contexts: model.joiner.predictor_proj(model.predictor(contexts))[:, 0],
        (torch.zeros(2, config.context_size, dtype=torch.int64),),
        {"y": BATCH},
        {"decoder_out": BATCH},
        {"decoder": {"context_size": config.context_size, "vocab_size": config.vocab_size}},
    )
    joiner = Graph(
        # With a time axis the linear layer is a MatMul, which `quantise` looks for.
        lambda frames, predicted: model.joiner(frames[:, None], predicted[:, None])[:, 0],
        (torch.zeros(2, config.joiner_dim), torch.ones(2, config.joiner_dim)),
        {"encoder_out": BATCH, "decoder_out": BATCH},
        {"logit": BATCH},
        {"joiner": {"joiner_dim": config.joiner_dim}},
    )
    return [encoder, decoder, joiner]


def _offline(model: AsrModel) -> Graph:
    def encode(features: Any, lengths: Tensor) -> tuple[Tensor, ...]:
        # The encoder pads a very short input under an `if`, which tracing loses.
        features = F.pad(features, (0, 0, 0, (MIN_FEATURE_FRAMES - features.shape[1]).clamp(min=0)))
        frames, lengths = model.encode(features, lengths)
        return *(head(frames) for head in heads(model).values()), lengths

    return Graph(
        encode,
        (torch.zeros(2, 100, NUM_BINS), torch.tensor([100, 90])),
        {"x": BATCH | {1: "T"}, "x_lens": BATCH},
        {HEAD_OUTPUTS[stem]: BATCH | {1: "T_out"} for stem in heads(model)} | {"encoder_out_lens": BATCH},
        {stem: {"model_type": "zipformer2_ctc" if stem == "ctc" else "zipformer2"} for stem in heads(model)},
    )


def _streaming(model: AsrModel, chunking: Chunking) -> Graph:
    start = model.encoder.initial_state(2, chunking)
    layouts = _state_layouts(model, list(start))
    window, shift = model.encoder.window(chunking)

    def runtime_state(state: State) -> list[Tensor]:
        return [layout.from_ours(state[key]) for key, layout in layouts.items()]

    def step(features: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        state = {key: layout.to_ours(value) for (key, layout), value in zip(layouts.items(), states)}
        frames, _ = model.encode(features, torch.full_like(state["frames_seen"], window), chunking, state)
        return *(head(frames) for head in heads(model).values()), *runtime_state(state)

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
    metadata: dict[str, object] = {key: ",".join(map(str, values)) for key, values in per_stack.items()}
    metadata |= {"model_type": "zipformer2", "T": window, "decode_chunk_len": shift}
    states = {layout.name: {layout.batch_axis: "N"} for layout in layouts.values()}
    return Graph(
        step,
        (torch.zeros(2, window, NUM_BINS), *runtime_state(start)),
        {"x": BATCH} | states,
        {HEAD_OUTPUTS[stem]: BATCH for stem in heads(model)} | {f"new_{name}": axes for name, axes in states.items()},
        dict.fromkeys(heads(model), metadata),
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
