"""A batch, and how one is read from the indexes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from asr_recipe.data.feeding.extraction import features_of
from asr_recipe.data.feeding.index import Index, Records
from asr_recipe.errors import UserError
from asr_recipe.features import FRAMES_PER_SECOND, NUM_BINS, PADDING, Fbank

NOISE_ONLY = "<noise>"  # the id of an example without speech
KEPT_NOISE_CLIPS = 64  # a small noise folder is decoded only once


@dataclass
class Batch:
    ids: list[str]  # joined utterances are "first+second"
    seconds: float  # all that the model hears: added pauses count, padding does not
    inputs: Tensor  # stored features [B, T, 80], or samples [B, N]; the Augmenter takes both
    lengths: Tensor  # [B], in frames or samples likewise
    tokens: Tensor  # [B, S], padded with 0; S is at least 1
    token_lengths: Tensor  # [B]
    noise: Tensor | None = None  # [frames, 80] or [samples], shared by the batch
    texts: list[str] = field(default_factory=list)  # raw transcripts, in dev batches
    failures: list[str] = field(default_factory=list)  # "id: cause" for what could not be read

    def to(self, device: torch.device | str) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def share_memory(self) -> "Batch":
        return self._map(Tensor.share_memory_)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        tensors: dict = {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)


@dataclass
class Example:
    name: str
    inputs: np.ndarray  # features [T, 80] or samples [N]
    tokens: np.ndarray


def collate(examples: list[Example], sample_rate: int, min_length: int = 0) -> Batch:
    stored = examples[0].inputs.ndim == 2
    lengths, counts = [len(each.inputs) for each in examples], [len(each.tokens) for each in examples]
    inputs = np.empty((len(examples), max(*lengths, min_length), *examples[0].inputs.shape[1:]), np.float32)
    tokens = np.zeros((len(examples), max(*counts, 1)), np.int64)
    for row, example in enumerate(examples):
        inputs[row, : lengths[row]] = example.inputs
        inputs[row, lengths[row] :] = PADDING if stored else 0
        tokens[row, : counts[row]] = example.tokens
    seconds = sum(lengths) / (FRAMES_PER_SECOND if stored else sample_rate)
    tensors = torch.from_numpy(inputs), torch.tensor(lengths), torch.from_numpy(tokens), torch.tensor(counts)
    return Batch([example.name for example in examples], seconds, *tensors)


def no_audio(stored: bool) -> np.ndarray:
    return np.zeros((0, NUM_BINS) if stored else 0, np.float32)


@dataclass
class Request:
    """All that decides a training batch; this is what a worker is sent."""

    rows: list[list[tuple[int, int]]]  # each example's (source, item) pairs: one, two to join, or none for noise
    frames: int  # no example may be longer, with its pauses
    seed: list[int]


@dataclass
class BatchReader(Dataset):
    sources: list[Index]
    tokens: list[Records]  # int32 ids for each utterance of each source
    noise: Index | None
    stored: bool
    mix_noise: bool
    join_frames: int  # the longest pause between joined utterances
    edge_frames: int  # the longest pause at either end
    _noise_clips: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    @property
    def sample_rate(self) -> int:
        return self.sources[0].sample_rate

    @property
    def frame_size(self) -> int:
        return 1 if self.stored else self.sample_rate // FRAMES_PER_SECOND

    def __getitem__(self, request: Request) -> Batch:
        rng = np.random.default_rng(request.seed)
        failures: list[str] = []
        rows = [(row, self._utterances(row, failures)) for row in request.rows]
        # If nothing could be read, noise stands in: the other ranks are waiting for this step.
        readable = [utterances for row, utterances in rows if utterances or not row] or [[]]
        examples = [self._example(row, request.frames, rng, failures) for row in readable]
        # Padded to the bucket's length, because convolution libraries set themselves up again for each new shape.
        batch = collate(examples, self.sample_rate, request.frames * self.frame_size)
        if self.mix_noise and self.noise:
            batch.noise = self._shared_noise(batch, rng, failures)
        batch.failures = failures
        return batch

    def _utterances(self, row: list[tuple[int, int]], failures: list[str]) -> list[Example]:
        examples = []
        for source, item in row:
            index = self.sources[source]
            if (inputs := load_or_note(index, item, failures)) is not None:
                tokens = np.frombuffer(self.tokens[source][item // len(index.speeds)], np.int32)
                examples.append(Example(index.name(item), inputs, tokens))
        return examples

    def _example(
        self, utterances: list[Example], frames: int, rng: np.random.Generator, failures: list[str]
    ) -> Example:
        if len(utterances) == 1 and not self.edge_frames:
            return utterances[0]
        filler = self._filler(rng, failures)

        def pause(frames: int) -> np.ndarray:
            return filler.take(rng.integers(len(filler)) + np.arange(frames * self.frame_size), axis=0, mode="wrap")

        if not utterances:
            return Example(NOISE_ONLY, pause(frames), np.zeros(0, np.int32))
        pauses = rng.integers(
            [self.edge_frames, *[self.join_frames] * (len(utterances) - 1), self.edge_frames], endpoint=True
        )
        room = max(frames * self.frame_size - sum(len(each.inputs) for each in utterances), 0) // self.frame_size
        if pauses.sum() > room:
            pauses = pauses * room // pauses.sum()
        pieces = [piece for each, gap in zip(utterances, pauses) for piece in (pause(gap), each.inputs)]
        return Example(
            "+".join(each.name for each in utterances),
            np.concatenate([*pieces, pause(pauses[-1])]),
            np.concatenate([each.tokens for each in utterances]),
        )

    def _filler(self, rng: np.random.Generator, failures: list[str]) -> np.ndarray:
        """What an example's pauses are cut from: digital silence, hiss, or a noise clip, at a random level."""
        kind, gain = rng.integers(3), 10 ** rng.uniform(-2, 0)
        filler = self._silence_and_hiss[int(kind > 0)]
        if kind == 2 and self.noise:
            item = int(rng.integers(len(self.noise)))
            # A third of MUSAN is speech, which the model must not learn to pass over.
            clip = None if self.noise.name(item).startswith("noise-speech-") else self._noise_clip(item, failures)
            filler = filler if clip is None else clip
        if self.stored:
            return np.maximum(filler + np.float32(2 * np.log(gain)), self._silence_and_hiss[0][0])
        return filler * np.float32(gain)

    @cached_property
    def _silence_and_hiss(self) -> list[np.ndarray]:
        hiss = np.random.default_rng(0).normal(0, 0.01, 5 * self.sample_rate).astype(np.float32)
        return [
            features_of(samples, Fbank(self.sample_rate)) if self.stored else samples for samples in (0 * hiss, hiss)
        ]

    def _noise_clip(self, item: int, failures: list[str]) -> np.ndarray | None:
        assert self.noise is not None
        clip = self._noise_clips.get(item)
        if clip is None and self.noise.frames[item, 0]:
            clip = load_or_note(self.noise, item, failures)
            if clip is not None and len(self._noise_clips) < KEPT_NOISE_CLIPS:
                self._noise_clips[item] = clip
        return clip

    def _shared_noise(self, batch: Batch, rng: np.random.Generator, failures: list[str]) -> Tensor | None:
        """Random clips end to end, from which each utterance takes a stretch: far less to read than a clip each."""
        assert self.noise is not None
        wanted = batch.inputs.shape[1] * max(len(batch.ids) / 8, 1) / self.frame_size
        items = rng.integers(len(self.noise), size=64)
        items = items[: 1 + np.searchsorted(self.noise.frames[items, 0].cumsum(), wanted)]
        clips = [clip for item in items.tolist() if (clip := self._noise_clip(item, failures)) is not None]
        if not clips:
            return None
        noise = np.concatenate(clips)
        unit = 2 ** max(len(noise).bit_length() - 4, 0)  # few lengths, since a GPU plans an FFT anew for each
        return torch.from_numpy(noise[: len(noise) // unit * unit])


def load_or_note(index: Index, item: int, failures: list[str]) -> np.ndarray | None:
    try:
        return index.load(item)
    except UserError as error:
        failures.append(f"{index.name(item)}: {error}")
        return None
