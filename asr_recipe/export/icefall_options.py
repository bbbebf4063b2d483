"""Between icefall's architecture options, the shapes in its checkpoints, and our model config."""

import logging
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from asr_recipe.errors import UserError, require
from asr_recipe.export.icefall_checkpoint import Checkpoint, Weights
from asr_recipe.features import NUM_BINS
from asr_recipe.files import read_json
from asr_recipe.model.config import ModelConfig, StackShape, ZipformerConfig
from asr_recipe.model.front_end import BANDS

log = logging.getLogger(__name__)

# In the order of StackShape's fields.
_PER_STACK = (
    *("downsampling_factor", "num_encoder_layers", "encoder_dim", "encoder_unmasked_dim", "feedforward_dim"),
    *("num_heads", "query_head_dim", "pos_head_dim", "value_head_dim", "cnn_module_kernel"),
)
_USUAL_HEAD = {"query_head_dim": 32, "pos_head_dim": 4, "value_head_dim": 12}


def icefall_options(config: ModelConfig) -> dict[str, Any]:
    """The architecture under icefall's option names."""
    options: dict[str, Any] = {name: list(column) for name, column in zip(_PER_STACK, zip(*config.encoder.stacks()))}
    options |= {"pos_dim": config.encoder.position_encoding_dim, "causal": config.causal}
    options |= {"use_transducer": config.transducer, "use_ctc": config.ctc}
    if config.transducer:
        options |= {"decoder_dim": config.predictor_dim, "joiner_dim": config.joiner_dim}
        options |= {"context_size": config.context_size}
    if config.attention_decoder:
        options |= {
            "use_attention_decoder": True,
            "attention_decoder_dim": config.attention_dim,
            "attention_decoder_num_layers": config.attention_layers,
            "attention_decoder_attention_dim": config.attention_heads * config.attention_head_dim,
            "attention_decoder_num_heads": config.attention_heads,
            "attention_decoder_feedforward_dim": config.attention_feedforward_dim,
        }
    return options


def infer_config(path: Path, checkpoint: Checkpoint, config_file: Path | None) -> ModelConfig:
    """Shapes decide all they can, then the options stored in the checkpoint, then `config_file`, which must agree."""
    weights = checkpoint.weights
    require(
        not any(".norm_final." in name for name in weights),
        f"{path}: an earlier icefall model (a Conformer, or the Zipformer of pruned_transducer_stateless7); "
        "only models of the `zipformer` recipes can be imported",
    )
    given = read_json(config_file) if config_file else {}
    require(isinstance(given, dict), f"{config_file}: must hold one JSON object with icefall's option names")
    given = {name.lstrip("-").replace("-", "_").lower(): value for name, value in given.items()}
    options = given | checkpoint.options
    try:
        config = _from_shapes(path, weights, options)
        if _has(weights, "attention_decoder."):
            config = _with_attention_decoder(path, config, weights, options)
        bands = weights["encoder_embed.out.weight"].shape[1] // config.encoder.front_end_channels[-1]
    except (KeyError, IndexError) as error:
        raise UserError(
            f"{path}: not a Zipformer of icefall's `zipformer` recipes: it has no usable {error}"
        ) from error
    require(
        bands == BANDS and str(options.get("feature_dim", NUM_BINS)) == str(NUM_BINS),
        f"{path}: its front end is not for {NUM_BINS} filterbank bins, the only kind supported",
    )
    found = icefall_options(config) | {"vocab_size": config.vocab_size, "feature_dim": NUM_BINS, "blank_id": 0}
    for name in sorted(given.keys() & found.keys()):
        stacks = len(config.encoder.factors) if name in _PER_STACK else 1
        require(
            _numbers(given, name, stacks) == _numbers(found, name, stacks),
            f"{config_file}: {name} is {given[name]}, but {path} has {found[name]}",
        )
    if unused := sorted(given.keys() - found.keys()):
        log.info(f"{config_file}: not used: {', '.join(unused)}")
    return config


def _from_shapes(path: Path, weights: Weights, options: dict[str, Any]) -> ModelConfig:
    channels = [len(weights[f"encoder_embed.conv.{i}.weight"]) for i in (0, 4, 7)]
    prefixes = list(takewhile(lambda p: _has(weights, p), (f"encoder.encoders.{i}." for i in count())))
    nested = "encoder." * _has(weights, "encoder.encoders.0.downsample.")
    encoding_dim = weights[f"encoder.encoders.0.{nested}layers.0.self_attn_weights.linear_pos.weight"].shape[1]
    known = {name: _numbers(options, name, len(prefixes)) for name in _PER_STACK if name in options}
    stacks = [
        _stack_shape(path, weights, prefix, {name: values[i] for name, values in known.items()})
        for i, prefix in enumerate(prefixes)
    ]
    if not known.keys() & {"num_heads", *_USUAL_HEAD}:
        heads = ",".join(str(stack.heads) for stack in stacks)
        log.info(f"Assuming num_heads {heads}, from icefall's usual head sizes; if yours differ, use --config")
    if "encoder_unmasked_dim" not in known:
        log.info("The file does not tell encoder_unmasked_dim, which only training uses; --config can give it")
    fields: list[Any] = [*map(list, zip(*stacks)), encoding_dim, channels]
    encoder = ZipformerConfig(*fields)

    causal = any(".causal_conv." in name for name in weights)
    if not _has(weights, "joiner."):
        return ModelConfig(encoder, causal, transducer=False, ctc=True, vocab_size=len(weights["ctc_output.1.weight"]))
    vocab_size, predictor_dim = weights["decoder.embedding.weight"].shape[:2]
    return ModelConfig(
        encoder,
        causal,
        ctc=_has(weights, "ctc_output."),
        vocab_size=vocab_size,
        context_size=weights["decoder.conv.weight"].shape[2] if "decoder.conv.weight" in weights else 1,
        predictor_dim=predictor_dim,
        joiner_dim=len(weights["joiner.encoder_proj.weight"]),
    )


def _with_attention_decoder(path: Path, config: ModelConfig, weights: Weights, options: dict[str, Any]) -> ModelConfig:
    layers, name = "attention_decoder.decoder.layers.", "attention_decoder_num_heads"
    inner, dim = weights[f"{layers}0.self_attn.linear_q.weight"].shape
    if name not in options and inner == 512:
        log.info(f"Assuming {name} 8, as is usual at this size; if yours differs, use --config")
        options = {name: 8}
    require(name in options, f"{path}: does not tell its {name}. Give --config a JSON file with the value")
    [heads] = _numbers(options, name, 1)
    require(heads > 0 and inner % heads == 0, f"{path}: {name} is {heads}, which does not divide {inner}")
    return replace(
        config,
        attention_decoder=True,
        attention_layers=next(i for i in count() if not _has(weights, f"{layers}{i}.")),
        attention_dim=dim,
        attention_heads=heads,
        attention_head_dim=inner // heads,
        attention_feedforward_dim=len(weights[f"{layers}0.feed_forward.0.weight"]),
    )


def _stack_shape(path: Path, weights: Weights, stack: str, known: dict[str, int]) -> StackShape:
    factor = len(weights.get(f"{stack}downsample.bias", [0]))
    prefix = f"{stack}encoder.layers." if factor > 1 else f"{stack}layers."
    layers = next(i for i in count() if not _has(weights, f"{prefix}{i}."))

    def shape(name: str) -> tuple[int, ...]:
        return weights[f"{prefix}0.{name}.weight"].shape

    feedforward_dim, dim = shape("feed_forward2.in_proj")[0], shape("feed_forward2.in_proj")[1]
    depthwise = "conv_module1.depthwise_conv"
    kernel = shape(depthwise + ".chunkwise_conv" * _has(weights, f"{prefix}0.{depthwise}.causal_conv"))[2]
    # Shapes show only the products of the head count and each head size.
    position = shape("self_attn_weights.linear_pos")[0]
    query, value = (shape("self_attn_weights.in_proj")[0] - position) // 2, shape("self_attn1.in_proj")[0]
    totals = dict(zip(_USUAL_HEAD, (query, position, value)))
    told = {name: known[name] for name in ("num_heads", *_USUAL_HEAD) if name in known}
    sizes = {name: size for name, size in (told or _USUAL_HEAD).items() if name in totals}
    heads = told.get("num_heads") or next((totals[name] // max(1, size) for name, size in sizes.items()), 0)
    require(
        heads > 0 and all(total == heads * sizes.get(name, total // heads) for name, total in totals.items()),
        f"{path}: the shapes in {stack[:-1]} do not fit the options {told}"
        if told
        else f"{path}: does not tell its num_heads, and its heads are not of icefall's usual sizes. "
        'Give --config a JSON file with the value used in training, such as {"num_heads": "4,4,4,8,4,4"}',
    )
    # The usual value in icefall's small, medium and large models.
    unmasked_dim = known.get("encoder_unmasked_dim", min(dim, 192 if dim <= 256 else 256 if dim <= 512 else 320))
    head_sizes = query // heads, position // heads, value // heads
    return StackShape(factor, layers, dim, unmasked_dim, feedforward_dim, heads, *head_sizes, kernel)


def _has(weights: Weights, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in weights)


def _numbers(options: dict[str, Any], name: str, length: int) -> list[int]:
    """An option given as a number, a list, a truth value or icefall's comma-separated string."""
    words = str(options[name]).lower().replace("true", "1").replace("false", "0").split(",")
    words = [word.strip("[]()' ").removesuffix(".0") for word in words]
    require(
        len(words) in (1, length) and all(word.isdecimal() for word in words),
        f"the option {name} is {options[name]!r}, but this checkpoint needs {length} whole number(s) there",
    )
    return [int(word) for word in words] * (length // len(words))
