"""Running exported files in onnxruntime, and comparing them with the PyTorch model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from onnxruntime import InferenceSession, SessionOptions
from torch import Tensor

from asr_recipe.export.sherpa_graphs import Head, heads
from asr_recipe.features import NUM_BINS, PADDING, length_mask
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.streaming import Chunking

Pairs = Iterator[tuple[Tensor, Tensor]]  # what the file gives, and what it should


class OnnxFile:
    """Tensors in and out by position, as in sherpa-onnx."""

    def __init__(self, path: Path) -> None:
        options = SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        self.session = InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs = self.session.get_inputs()

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        feed = {slot.name: tensor.contiguous().numpy() for slot, tensor in zip(self.inputs, tensors, strict=True)}
        return [torch.from_numpy(output) for output in self.session.run(None, feed)]

    def stream(self, features: Tensor, window: int, shift: int) -> Tensor:
        """A streaming encoder's output for every whole window of `features` [B, T, 80], from a state of zeros."""
        shapes = [[len(features) if size == "N" else size for size in slot.shape] for slot in self.inputs[1:]]
        states = [*map(torch.zeros, shapes[:-1]), torch.zeros(shapes[-1], dtype=torch.int64)]
        outputs = []
        for windows in features.unfold(1, window, shift).unbind(1):
            output, *states = self(windows.mT, *states)
            outputs.append(output)
        return torch.cat(outputs, dim=1)


@torch.no_grad()
def difference(path: Path, model: AsrModel, chunking: Chunking | None) -> float:
    """The worst relative RMS error of one file, on other lengths and batch sizes than it was traced with."""
    file, part, random = OnnxFile(path), path.name.split(".")[0], torch.Generator().manual_seed(0)
    if part == "decoder":
        pairs = _decoder(file, model, random)
    elif part == "joiner":
        inputs = torch.randn(2, 37, model.config.joiner_dim, generator=random)
        pairs = iter([(file(*inputs)[0], model.joiner(*inputs))])
    else:
        head = heads(model)[part]
        pairs = _streaming(file, model, head, chunking, random) if chunking else _offline(file, model, head, random)
    errors = [
        (got - right).norm() / (right - right.mean()).norm() if got.shape == right.shape else torch.tensor(torch.inf)
        for got, right in pairs
    ]
    return torch.stack(errors).max().item()  # unlike Python's max, this never overlooks a NaN


def _decoder(file: OnnxFile, model: AsrModel, random: torch.Generator) -> Pairs:
    contexts = torch.randint(model.config.vocab_size, (37, model.config.context_size), generator=random)
    for batch in contexts, model.predictor.with_start(contexts[:1, :0]):
        yield file(batch)[0], model.joiner.predictor_proj(model.predictor(batch))[:, 0]


def _offline(file: OnnxFile, model: AsrModel, head: Head, random: torch.Generator) -> Pairs:
    for lengths in torch.tensor([57]), torch.tensor([310, 163, 24]):
        features = _speech_like(len(lengths), int(lengths.max()), random)
        features[~length_mask(lengths, features.shape[1])] = PADDING
        (got, got_lengths), (frames, frame_lengths) = file(features, lengths), model.encode(features, lengths)
        yield got[length_mask(got_lengths, got.shape[1])], head(frames)[length_mask(frame_lengths, frames.shape[1])]


def _streaming(file: OnnxFile, model: AsrModel, head: Head, chunking: Chunking, random: torch.Generator) -> Pairs:
    """Against the masked pass over whole utterances, for long enough that the caches fill and move on."""
    window, shift = model.encoder.window(chunking)
    for streams, steps in (3, 2), (1, chunking.left_context // chunking.size + 2):
        features = _speech_like(streams, window + (steps - 1) * shift, random)
        frames, _ = model.encode(features, torch.full((streams,), features.shape[1]), chunking)
        yield file.stream(features, window, shift), head(frames)[:, : steps * chunking.size // 2]


def _speech_like(batch: int, frames: int, random: torch.Generator) -> Tensor:
    """Noise with the level of real features, and a loudness that changes from frame to frame."""
    loudness = 2 * torch.randn(batch, frames, 1, generator=random) - 7
    return loudness + 2 * torch.randn(batch, frames, NUM_BINS, generator=random)
