"""Writing a model as the folder of ONNX files that sherpa-onnx loads."""

import copy
import io
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from asr_recipe.errors import require
from asr_recipe.export.onnx_check import difference
from asr_recipe.export.onnx_rewrites import drop_outputs, expand_softplus, quantise
from asr_recipe.export.sherpa_graphs import HEAD_OUTPUTS, Graph, graphs
from asr_recipe.export.sherpa_readme import TITLE, readme
from asr_recipe.files import written_whole
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.streaming import Chunking
from asr_recipe.text.tokenizer import WORD_MARK, Tokenizer

log = logging.getLogger(__name__)

DEFAULT_CHUNKING = Chunking(16, 128)
OPSET = 17
# RMS errors over the output's deviation. Rounding to int8 costs a few percent; a broken graph is off by about 1.
TOLERANCES = {".onnx": 1e-3, ".int8.onnx": 0.5}
_OUR_FILES = {"README.md", "tokens.txt", "bpe.vocab"} | {
    part + suffix for part in ("encoder", "decoder", "joiner", "ctc") for suffix in TOLERANCES
}


_NO_TDT = "sherpa-onnx cannot run this kind of token-and-duration transducer (model.durations)"


def export_obstacle(config: ModelConfig) -> str | None:
    """Why no part of such a model can be exported, if that is so."""
    return (
        f"{_NO_TDT}, and the model has no CTC head to export instead" if config.durations and not config.ctc else None
    )


def export_onnx(folder: ModelFolder, out: Path, chunking: Chunking | None = None) -> None:
    """Write `out` whole, once every file in it has matched PyTorch. A causal model is exported for streaming."""
    require(_is_replaceable(out), f"{out}: exists and holds other files than an earlier export's; choose a new folder")
    folder = replace(folder, model=_runnable_part(folder.model))
    model = folder.model
    chunking = chunking or (DEFAULT_CHUNKING if model.config.causal else None)
    with written_whole(out.resolve()) as scratch:
        scratch.mkdir()
        for graph in graphs(model, chunking):
            _write(model, graph, scratch)
        for file in sorted(scratch.iterdir()):
            error, limit = difference(file, model, chunking), TOLERANCES["".join(file.suffixes)]
            require(
                error <= limit,
                f"{file.name} differs from PyTorch by {error:.2g} (the limit is {limit}), so {out} was not written. "
                f"Please report this, with torch {torch.__version__} and onnx {onnx.__version__}",
            )
            log.info(f"{file.name} matches PyTorch (relative error {error:.1g})")
        _write_tokens(folder.tokenizer, scratch / "tokens.txt")
        folder.tokenizer.write_vocab(scratch / "bpe.vocab")
        (scratch / "README.md").write_text(readme(folder, chunking), encoding="utf-8")
    form = f"streaming, chunk {chunking.size}, left context {chunking.left_context}" if chunking else "offline"
    log.info(f"Wrote {out} ({form}); its README.md has the lines that run it in sherpa-onnx")


def _runnable_part(model: AsrModel) -> AsrModel:
    obstacle = export_obstacle(model.config)
    require(not obstacle, f"{obstacle}. Use `asr-recipe transcribe`, or train with loss.ctc_weight above 0")
    if model.config.attention_decoder:
        log.info("The attention decoder is left out: sherpa-onnx has no second pass that can run it")
    if model.config.durations:
        log.warning(f"Only the CTC head is exported: {_NO_TDT}")
        model = copy.copy(model)
        model.config = replace(model.config, transducer=False, durations=[])
    return model


class _Traced(nn.Module):
    """The exporter takes weights from a module, and keeps those that the function uses."""

    def __init__(self, model: AsrModel, graph: Graph) -> None:
        super().__init__()
        self.model, self.graph = model, graph

    def forward(self, *inputs: Tensor) -> Any:
        return self.graph.function(*inputs)


def _write(model: AsrModel, graph: Graph, folder: Path) -> None:
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # the self-check judges the trace
        torch.onnx.export(
            _Traced(model, graph).eval(),
            graph.example,
            buffer,
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            dynamic_axes=graph.inputs | graph.outputs,
            opset_version=OPSET,
            dynamo=False,  # tracing takes seconds, and needs no further package
        )
    for stem, metadata in graph.files.items():
        proto = onnx.load_from_string(buffer.getvalue())
        metadata = metadata | {"version": 1, "model_author": "asr-recipe"}
        onnx.helper.set_model_props(proto, {key: str(value) for key, value in metadata.items()})
        drop_outputs(proto.graph, [HEAD_OUTPUTS[other] for other in graph.files if other != stem])
        expand_softplus(proto.graph)
        onnx.save(proto, folder / f"{stem}.onnx")
        quantise(proto.graph)
        onnx.save(proto, folder / f"{stem}.int8.onnx")


def _write_tokens(tokenizer: Tokenizer, path: Path) -> None:
    tokenizer.write_tokens(path)
    # When the largest byte is 0xC6, as with Azerbaijani's Ə, the runtime guesses byte-level BPE and garbles the text.
    largest = max(b"".join(piece.removeprefix(WORD_MARK).encode() for piece in tokenizer.pieces))
    if largest == 0xC6 and not tokenizer.is_byte_level:
        with path.open("a", encoding="utf-8") as file:
            file.write(f"#⁇ {tokenizer.size}\n")  # a larger byte, under an id that the model never outputs


def _is_replaceable(out: Path) -> bool:
    if not out.is_dir():
        return not out.exists()
    names = {file.name for file in out.iterdir()}
    if "README.md" not in names:
        return not names
    return names <= _OUR_FILES and (out / "README.md").read_bytes().startswith(TITLE.encode())
