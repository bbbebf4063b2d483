"""How our weights are named and laid out in icefall's checkpoints."""

import re

from torch import Tensor

from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.front_end import BANDS

# Applied in order to our name.
_RENAMES = (
    (r"^encoder\.front_end\.conv1", "encoder_embed.conv.0"),
    (r"^encoder\.front_end\.conv2", "encoder_embed.conv.4"),
    (r"^encoder\.front_end\.conv3", "encoder_embed.conv.7"),
    (r"^encoder\.front_end\.depthwise", "encoder_embed.convnext.depthwise_conv"),
    (r"^encoder\.front_end\.expand", "encoder_embed.convnext.pointwise_conv1"),
    (r"^encoder\.front_end\.contract", "encoder_embed.convnext.pointwise_conv2"),
    (r"^encoder\.front_end\.out", "encoder_embed.out"),
    (r"^encoder\.front_end\.norm", "encoder_embed.out_norm"),
    (r"^encoder\.downsample", "encoder.downsample_output"),
    (r"(stacks\.\d+)\.bypass", r"\1.out_combiner"),
    (r"\.stacks\.", ".encoders."),
    (r"\.scale$", ".bypass_scale"),
    (r"\.middle_bypass", ".bypass_mid"),
    (r"\.attention_weights", ".self_attn_weights"),
    (r"\.position_proj", ".linear_pos"),
    (r"\.attention(\d)", r".self_attn\1"),
    (r"\.nonlinear_attention", ".nonlin_attention"),
    (r"\.convolution(\d)", r".conv_module\1"),
    (r"\.depthwise\.", ".depthwise_conv."),
    (r"\.causal\.", ".causal_conv."),
    (r"\.in_chunk", ".chunkwise_conv"),
    (r"\.edge_scale", ".chunkwise_conv_scale"),
    (r"^predictor", "decoder"),
    (r"\.predictor_proj", ".decoder_proj"),
    (r"^joiner\.output", "joiner.output_linear"),
    (r"^simple_(am|lm)", r"simple_\1_proj"),
    (r"^ctc_head", "ctc_output.1"),
    (r"^attention_decoder\.embedding", "attention_decoder.embed"),
    (r"^attention_decoder\.output", "attention_decoder.output_layer"),
    (r"^attention_decoder", "attention_decoder.decoder"),
    (r"\.token_norm", ".norm_self_attn"),
    (r"\.token_attention", ".self_attn"),
    (r"\.frame_norm", ".norm_src_attn"),
    (r"\.frame_attention", ".src_attn"),
    (r"(_attn)\.(q|k|v)(uery|ey|alue)", r"\1.linear_\2"),
    (r"\.feedforward_norm", ".norm_ff"),
    (r"\.expand", ".feed_forward.0"),
    (r"\.contract", ".feed_forward.3"),
)


def icefall_name(model: AsrModel, name: str) -> str:
    stack = re.match(r"encoder\.stacks\.(\d+)\.layers", name)
    if stack and model.config.encoder.factors[int(stack[1])] > 1:
        name = name.replace(".layers.", ".encoder.layers.")
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def from_icefall_layout(name: str, value: Tensor) -> Tensor:
    """The front end is channels-last here, and its 1 x 1 convolutions are linear layers. `name` is ours."""
    if name == "encoder.front_end.out.weight":
        return value.unflatten(1, (-1, BANDS)).mT.flatten(1)
    if name in ("encoder.front_end.expand.weight", "encoder.front_end.contract.weight"):
        return value.flatten(1)
    return value


def to_icefall_layout(name: str, value: Tensor) -> Tensor:
    if name == "encoder.front_end.out.weight":
        return value.unflatten(1, (BANDS, -1)).mT.flatten(1)
    if name in ("encoder.front_end.expand.weight", "encoder.front_end.contract.weight"):
        return value[..., None, None]
    return value


def icefall_weights(model: AsrModel) -> dict[str, Tensor]:
    """Every entry of icefall's state dict for this model."""
    weights = {}
    for name, value in model.state_dict().items():
        key = icefall_name(model, name)
        weights[key] = to_icefall_layout(name, value)
        if key.endswith(".bypass.bypass_scale"):
            # Each of icefall's layers has a parameter that nothing reads, so it keeps its initial value.
            weights[key.replace(".bypass.", ".")] = value.new_full(value.shape, 0.5)
    return weights
