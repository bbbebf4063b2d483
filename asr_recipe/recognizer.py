"""The inference interface."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_recipe.audio import read_audio
from asr_recipe.errors import require
from asr_recipe.features import FRAMES_PER_SECOND, PADDING, Fbank, length_mask
from asr_recipe.inference.result import Result
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.streaming import Chunking
from asr_recipe.search import base
from asr_recipe.search.options import SearchOptions, make_search

TAIL_FRAMES = 30


class Recognizer:
    def __init__(self, folder: ModelFolder, device: str | torch.device | None = None) -> None:
        self.model = folder.model if device is None else folder.model.to(device)
        self.tokenizer, self.sample_rate = folder.tokenizer, folder.sample_rate
        self.device = next(self.model.parameters()).device
        self.fbank = Fbank(self.sample_rate).to(self.device)

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device | None = None) -> "Recognizer":
        return cls(ModelFolder.load(Path(folder)), device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def transcribe(self, inputs: Sequence[Any], method: str | None = None, **options: Any) -> list[Result]:
        results = []
        for item in inputs:
            samples = item if isinstance(item, np.ndarray) else read_audio(item, self.sample_rate)
            batch = torch.as_tensor(samples, device=self.device)[None]
            features, lengths = self.fbank(batch, torch.tensor([len(samples)], device=self.device))
            results += self.transcribe_features(features, lengths, method, **options)
        return results

    @torch.inference_mode()
    def transcribe_features(
        self,
        features: Tensor,
        lengths: Tensor,
        method: str | None = None,
        chunk_size: int = 16,
        left_context: int = 128,
        **options: Any,
    ) -> list[Result]:
        unknown = set(options) - {field.name for field in fields(SearchOptions)}
        require(not unknown, f"unknown option {', '.join(unknown)}")
        search = make_search(self.model, method, SearchOptions(**options))
        chunking = Chunking(chunk_size, left_context) if self.model.config.causal and chunk_size != -1 else None
        lengths, order = lengths.to(self.device).sort(descending=True)
        features, tail = features.to(self.device)[order], TAIL_FRAMES * self.model.config.causal
        features = F.pad(features, (0, 0, 0, tail))
        features = features.masked_fill(~length_mask(lengths, features.shape[1])[..., None], PADDING)
        frames, counts = self.model.encode(features, lengths + tail, chunking)
        counts = (counts * (self.model.encoder.output_frames(lengths) > 0)).tolist()
        rows = len(counts)
        state, paths = search.advance(search.start(rows), [[base.Path()]] * rows, frames, counts, [0] * rows)
        results = [
            Result(path, score, length / FRAMES_PER_SECOND, self.tokenizer, self.model.encoder.frame_seconds)
            for (path,), (score,), length in zip(paths, state["score"].tolist(), lengths.tolist())
        ]
        return [results[i] for i in order.argsort().tolist()]
