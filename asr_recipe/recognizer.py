"""The inference interface: audio in, text out."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_recipe.errors import UserError, require, require_choice
from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS, Fbank
from asr_recipe.inference.decoder import Decoder, batches
from asr_recipe.inference.engine import Engine, fast_engine
from asr_recipe.inference.pauses import LONG_SILENCE, Piece, is_silent, split_at_pauses
from asr_recipe.inference.result import Result, joined
from asr_recipe.inference.sources import blocks_of
from asr_recipe.inference.stream import Stream, advance
from asr_recipe.model.folder import ModelFolder
from asr_recipe.search.alignment import CtcAlignment, TransducerAlignment
from asr_recipe.search.hypothesis import EMPTY
from asr_recipe.search.options import DecodeOptions
from asr_recipe.search.scorers import TransducerScorer

# A path; mono samples at the model's rate, as floats in [-1, 1] or int16; or an iterator of blocks of such samples.
Audio = str | os.PathLike[str] | np.ndarray | Tensor | Iterator[np.ndarray]


class Recognizer:
    """The `options` of each method are the fields of `DecodeOptions`. A result never depends on its batch."""

    def __init__(self, folder: ModelFolder, device: str | torch.device | None = None, fast: bool = False) -> None:
        """The model is moved to `device` if one is given, and otherwise used as it is, even while it trains.

        With `fast`, a GPU runs a compiled bfloat16 encoder and CUDA graphs. The weights must then stay as they are.
        """
        self.model = folder.model if device is None else folder.model.to(_usable(device))
        self.tokenizer, self.sample_rate = folder.tokenizer, folder.sample_rate
        self.device = next(self.model.parameters()).device
        self.fbank = Fbank(self.sample_rate).to(self.device)
        self._engine = fast_engine(self.device) if fast else Engine()

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device | None = None, fast: bool = False) -> "Recognizer":
        """Open a model folder, by default on a GPU if there is one."""
        model = ModelFolder.load(Path(folder).expanduser())
        return cls(model, device or ("cuda" if torch.cuda.is_available() else "cpu"), fast)

    def transcribe(
        self, inputs: Iterable[Audio], method: str | None = None, channel: int | None = None, **options: Any
    ) -> list[Result]:
        """One result for each input. Files are downmixed unless a `channel` is named, and long ones split at pauses."""
        results = []
        for result in self.transcribe_each(inputs, method, channel, **options):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results

    def transcribe_each(
        self, inputs: Iterable[Audio], method: str | None = None, channel: int | None = None, **options: Any
    ) -> Iterator[Result | UserError]:
        """Like `transcribe`, but results come in order as they are ready, and a bad input gives its error."""
        decoder = self._decoder(DecodeOptions.of(method, options))
        inputs = [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray | Tensor) else inputs
        return self._transcribed(inputs, channel, decoder)

    def transcribe_features(
        self, features: Tensor, lengths: Tensor, method: str | None = None, **options: Any
    ) -> list[Result]:
        """Filterbank features [B, T, 80] with any padding, and their counts [B]. Nothing is split."""
        counts = torch.as_tensor(lengths).tolist()
        require(
            features.ndim == 3 and features.shape[::2] == (len(counts), NUM_BINS),
            f"features must have the shape [{len(counts)}, frames, {NUM_BINS}], not {list(features.shape)}",
        )
        require(all(0 <= n <= features.shape[1] for n in counts), f"lengths must be from 0 to {features.shape[1]}")
        decoder = self._decoder(DecodeOptions.of(method, options))
        rows = [row[:count] for row, count in zip(features.detach().unbind(), counts)]
        ends = [count / FRAMES_PER_SECOND for count in counts]
        return decoder.decode(rows, [0] * len(rows), ends, [decoder.tail] * len(rows))

    def stream(
        self,
        chunk_size: int | None = None,
        left_context: int | None = None,
        method: str | None = None,
        endpointing: bool = False,
        pause: float = 0.8,
        **options: Any,
    ) -> Stream:
        """Open a stream of a causal model. With `endpointing`, `pause` seconds without a token close a segment."""
        require(pause > 0, f"pause={pause} must be above 0 seconds")
        settings = DecodeOptions.of(method, options | {"chunk_size": chunk_size, "left_context": left_context})
        return Stream(Decoder(self.model, self.tokenizer, settings, self._engine), self.fbank, endpointing, pause)

    def advance(self, streams: Iterable[Stream]) -> list[Result]:
        """Decode what `feed` and `close` have queued on the streams, in batches, and return each one's result."""
        return advance(list(streams))

    @torch.inference_mode()
    def align(self, audio: Audio, text: str, head: str | None = None, channel: int | None = None) -> Result:
        """The times and confidences of the words of a known transcript. `head` is "transducer" or "ctc"."""
        require_choice("head", head or "ctc", ("transducer", "ctc"))
        require(head is None or getattr(self.model.config, head), f"this model has no {head} head")
        if self.model.config.durations:
            require(
                self.model.config.ctc and head != "transducer",
                "a token-and-duration transducer skips frames, so such a model aligns only with a CTC head",
            )
            head = "ctc"
        decoder = self._decoder(DecodeOptions("ctc_greedy" if head == "ctc" else "greedy"))
        scorer, tokens = decoder.search.scorer, self.tokenizer.encode(text)
        require(tokens, "the transcript to align has no words")
        if self.tokenizer.unk_id in tokens:
            word = next(word for word in text.split() if self.tokenizer.unk_id in self.tokenizer.encode(word))
            raise UserError(f"the model's vocabulary cannot spell {word!r}; write it as it is spoken")
        search = (
            TransducerAlignment(scorer, tokens)
            if isinstance(scorer, TransducerScorer)
            else CtcAlignment(scorer, tokens)
        )
        state, hypotheses = search.start(1), [[EMPTY] * search.width]
        for piece in self._pieces(audio, channel):
            frames, counts, restarts = decoder.encode(self._features([piece], decoder), [decoder.tail])
            state, hypotheses = search.advance(state, hypotheses, frames, counts, [piece.start], restarts)
        result = decoder.result(hypotheses[0], search.scores(state, final=True)[0].tolist(), self._end(piece))
        require(
            result.score > -math.inf, "the transcript does not fit the audio: it has words that are not spoken there"
        )
        return replace(result, _word_gap=math.inf)  # the words are given

    def _decoder(self, options: DecodeOptions) -> Decoder:
        """A plain call shares nothing, so it sees the weights as they are now, and need not wait for other threads."""
        return Decoder(self.model, self.tokenizer, options, self._engine if self._engine.fast else None)

    def _transcribed(
        self, inputs: Iterable[Audio], channel: int | None, decoder: Decoder
    ) -> Iterator[Result | UserError]:
        """Pieces of all the inputs queue up until they fill a search's batch."""
        queue: list[tuple[list[Result], Piece]] = []  # each with the list that its result goes to
        unreported: list[list[Result] | UserError] = []
        queued_samples = 0

        def flush() -> Iterator[Result | UserError]:
            pieces = [piece for _, piece in queue]
            features, starts = self._features(pieces, decoder), [piece.start for piece in pieces]
            closing = LONG_SILENCE * self.sample_rate
            tails = [0 if is_silent(piece.samples[-closing:]) else decoder.tail for piece in pieces]
            for (parts, _), result in zip(queue, decoder.decode(features, starts, list(map(self._end, pieces)), tails)):
                parts.append(result)
            for done in unreported:
                yield done if isinstance(done, UserError) else joined(done, decoder.options.nbest)
            queue.clear()
            unreported.clear()

        for audio in inputs:
            parts: list[Result] = []
            try:
                for piece in self._pieces(audio, channel):
                    if queued_samples + len(piece.samples) > decoder.search_seconds * self.sample_rate:
                        yield from flush()
                        queued_samples = 0
                    queue.append((parts, piece))
                    queued_samples += len(piece.samples)
                unreported.append(parts)
            except UserError as error:
                unreported.append(error)
        yield from flush()

    def _pieces(self, audio: Audio, channel: int | None) -> Iterator[Piece]:
        blocks = blocks_of(audio, self.sample_rate, channel)
        return split_at_pauses(blocks, self.sample_rate, self.model.encoder.frame_seconds)

    def _end(self, piece: Piece) -> float:
        return piece.start * self.model.encoder.frame_seconds + len(piece.samples) / self.sample_rate

    def _features(self, pieces: list[Piece], decoder: Decoder) -> list[Tensor]:
        lengths = [0 if is_silent(piece.samples) else len(piece.samples) for piece in pieces]
        features: dict[int, Tensor] = {}
        for rows in batches(lengths, decoder.encoder_seconds * self.sample_rate):
            samples = np.zeros((len(rows), lengths[rows[0]]), np.float32)
            for row, i in zip(samples, rows):
                row[: lengths[i]] = pieces[i].samples[: lengths[i]]
            counts = torch.tensor([lengths[i] for i in rows], device=self.device)
            batch, _ = self.fbank(torch.from_numpy(samples).to(self.device), counts)
            features |= {i: row[: self.fbank.num_frames(lengths[i])] for i, row in zip(rows, batch.unbind())}
        return [features[i] for i in range(len(pieces))]


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise UserError(f"device={device} cannot be used here: {str(error).splitlines()[0]}") from error
