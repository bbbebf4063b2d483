"""Features and augmentation for a whole batch, on its device, without the host ever reading a value."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from asr_recipe.data.feeding.batch import Batch
from asr_recipe.errors import require, require_not_negative
from asr_recipe.features import NUM_BINS, PADDING, Fbank, length_mask

TWO_VIEW_MASKING = 2.5  # CR-CTC masks so many times more of the frames


@dataclass
class AugmentConfig:
    """The defaults are icefall's. A count, width or probability of 0 turns its part off."""

    speeds: list[float] = field(default_factory=lambda: [0.9, 1.0, 1.1])  # an epoch is one pass at each
    noise_probability: float = 0.5  # of mixing an utterance with corpus.noise
    noise_snr: list[float] = field(default_factory=lambda: [10.0, 20.0])  # lowest and highest, in dB
    warp_probability: float = 0.9
    time_warp: int = 80  # the most frames that a point is moved
    mask_probability: float = 0.9
    frequency_masks: int = 2
    frequency_mask_width: int = 27  # each mask is narrower than this, in bins
    time_masks: int = 10  # the most that an utterance gets
    time_mask_width: int = 100  # each mask is narrower than this, in frames
    time_mask_fraction: float = 0.15  # the most of an utterance that is masked
    join_fraction: float = 0.0  # of utterances are joined in pairs around a pause, if the pair fits the limits
    join_pause: float = 3.0  # the longest such pause, in seconds
    edge_pause: float = 0.0  # the longest pause added at each end of an example, in seconds
    noise_only_fraction: float = 0.0  # examples without speech or text, for each utterance

    def __post_init__(self) -> None:
        speeds, snr = list(self.speeds), list(self.noise_snr)
        require(
            speeds and len(set(speeds)) == len(speeds) and all(0.5 <= speed <= 2 for speed in speeds),
            f"augment.speeds={speeds} must list different factors from 0.5 to 2; [1.0] turns perturbation off",
        )
        require(len(snr) == 2 and snr[0] <= snr[1], f"augment.noise_snr={snr} must be [lowest, highest]")
        for name, value in vars(self).items():
            if name.endswith(("_probability", "_fraction")):
                require(0 <= value <= 1, f"augment.{name}={value} must be from 0 to 1")
        require_not_negative("augment", self, "time_warp", "frequency_masks", "time_masks", "time_mask_width")
        require_not_negative("augment", self, "join_pause", "edge_pause")
        width = self.frequency_mask_width
        require(0 <= width <= NUM_BINS, f"augment.frequency_mask_width={width} must be from 0 to {NUM_BINS}")


class Augmenter:
    def __init__(self, config: AugmentConfig, sample_rate: int, device: torch.device | str, views: int = 1) -> None:
        """With two `views`, an augmented batch comes twice over, [2B, ...]: warped alike and masked apart."""
        if views > 1:
            fraction = min(1.0, TWO_VIEW_MASKING * config.time_mask_fraction)
            config = replace(
                config, time_masks=round(TWO_VIEW_MASKING * config.time_masks), time_mask_fraction=fraction
            )
        self.config, self.views = config, views
        self.fbank = Fbank(sample_rate).to(device)
        self.generator = torch.Generator(device)

    @torch.no_grad()
    def __call__(self, batch: Batch, seed: int | None) -> tuple[Tensor, Tensor]:
        """Features [B, T, 80] and lengths [B] of a batch on the device, augmented by `seed` unless it is None."""
        config = self.config
        features, lengths = self._features(batch.inputs, batch.lengths)
        if seed is None:
            return features, lengths
        self.generator.manual_seed(seed)
        valid = length_mask(lengths, features.shape[1])[..., None]
        if batch.noise is not None and config.noise_probability:
            count = torch.full_like(lengths[:1], len(batch.noise))
            features = self._add_noise(features, valid, self._features(batch.noise[None], count)[0][0])
        if config.time_warp and config.warp_probability:
            features = self._warp(features, lengths)
        if self.views > 1:
            features, lengths, valid = (torch.cat([part] * self.views) for part in (features, lengths, valid))
        if config.mask_probability:
            features = self._mask(features, lengths, valid)
        return torch.where(valid, features, PADDING), lengths

    def _features(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return (inputs, lengths) if inputs.dim() == 3 else self.fbank(inputs, lengths)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device)

    def _add_noise(self, features: Tensor, valid: Tensor, noise: Tensor) -> Tensor:
        """Each chosen utterance gets its own stretch of `noise` [frames, 80], added as mel energies."""
        chosen, start, level = self._uniform(3, len(features), 1)
        frames = (start * len(noise)).long() + torch.arange(features.shape[1], device=features.device)
        speech, noise = features.exp(), _rows(noise.exp(), frames % len(noise))
        speech_energy, noise_energy = ((part.sum(2) * valid[..., 0]).sum(1, keepdim=True) for part in (speech, noise))
        lowest, highest = self.config.noise_snr
        gain = speech_energy / noise_energy.clamp(min=1e-20) * 10 ** (-(lowest + level * (highest - lowest)) / 10)
        return speech.addcmul_(noise, (gain * (chosen < self.config.noise_probability))[..., None]).log_()

    def _warp(self, features: Tensor, lengths: Tensor) -> Tensor:
        reach, lengths = self.config.time_warp, lengths[:, None]
        chosen, where, shift = self._uniform(3, len(features), 1)
        chosen = (chosen < self.config.warp_probability) & (lengths > 2 * reach + 1)
        split = reach + 1 + (where * (lengths - 2 * reach - 1)).long()
        moved = split - reach + (shift * (2 * reach + 1)).long()
        return warp_time(features, lengths, split * chosen, moved * chosen)

    def _mask(self, features: Tensor, lengths: Tensor, valid: Tensor) -> Tensor:
        config, (rows, frames, bins), lengths = self.config, features.shape, lengths[:, None]
        chosen = self._uniform(rows, 1) < config.mask_probability
        budget = lengths * config.time_mask_fraction
        count = (budget / max(config.time_mask_width, 1)).ceil().clamp(max=config.time_masks)
        widest = (budget / count.clamp(min=1)).floor().clamp(max=config.time_mask_width)
        in_use = chosen & (torch.arange(config.time_masks, device=features.device) < count)
        in_time = self._spans(widest * in_use, lengths, frames)
        in_frequency = self._spans(config.frequency_mask_width * chosen.expand(-1, config.frequency_masks), bins, bins)
        mean = (features.sum(2) * valid[..., 0]).sum(1, keepdim=True) / (lengths * bins).clamp(min=1)
        return torch.where(in_time[:, :, None] | in_frequency[:, None], mean[..., None], features)

    def _spans(self, limits: Tensor, lengths: Tensor | int, size: int) -> Tensor:
        """[B, size], true in random spans narrower than `limits` [B, spans] that lie inside `lengths`."""
        width, start = self._uniform(2, *limits.shape)
        width = (width * limits).floor()
        start = (start * (lengths - width + 1)).floor()
        offset = torch.arange(size, device=limits.device) - start[..., None]
        return ((offset >= 0) & (offset < width[..., None])).any(1)


def warp_time(features: Tensor, lengths: Tensor, split: Tensor, moved: Tensor) -> Tensor:
    """Move frame `split` to `moved`, resizing each side as bicubic interpolation does.

    Features are [B, T, 80] and the rest [B, 1]. Equal `split` and `moved` leave an utterance as it is.
    """
    rows, frames, bins = features.shape
    frame = torch.arange(frames, device=features.device)
    left = frame < moved
    first, old_size = torch.where(left, 0, split), torch.where(left, split, lengths - split).clamp(min=1)
    place, new_size = torch.where(left, frame, frame - moved), torch.where(left, moved, lengths - moved).clamp(min=1)
    position = (place + 0.5) * (old_size / new_size) - 0.5
    taps = position.floor() + torch.arange(-1, 3, device=features.device)[:, None, None]  # [4, B, T]
    distance = (taps - position).abs()
    near = (1.25 * distance - 2.25) * distance * distance + 1  # the cubic convolution kernel with a = -0.75
    weights = torch.where(distance <= 1, near, ((3.75 - 0.75 * distance) * distance - 6) * distance + 3)[..., None]
    first = first + frames * torch.arange(rows, device=features.device)[:, None]
    sources, table = first + torch.minimum(taps.long().clamp(min=0), old_size - 1), features.reshape(-1, bins)
    warped = _rows(table, sources[0]).mul_(weights[0])
    for source, weight in zip(sources[1:], weights[1:]):
        warped.addcmul_(_rows(table, source), weight)
    return warped


def _rows(table: Tensor, numbers: Tensor) -> Tensor:
    return table.index_select(0, numbers.flatten()).unflatten(0, numbers.shape)  # much faster than table[numbers]
