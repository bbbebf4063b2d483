"""Kaldi-compatible log-mel filterbanks, batched, on any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_recipe.errors import require

NUM_BINS = 80
FRAMES_PER_SECOND = 100
PADDING = math.log(1e-10)  # what icefall and sherpa-onnx pad with; below any real feature


def check_sample_rate(sample_rate: int) -> None:
    require(
        8000 <= sample_rate <= 48000 and sample_rate % 400 == 0,
        f"features.sample_rate={sample_rate} must be a multiple of 400 from 8000 to 48000, such as 8000 or 16000; "
        "audio at other rates is resampled to it",
    )


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """[B, size], true inside each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class Fbank(nn.Module):
    """25 ms windows every 10 ms, with the settings that lhotse and sherpa-onnx share."""

    taper: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int = 16000) -> None:
        super().__init__()
        check_sample_rate(sample_rate)
        self.sample_rate = sample_rate
        self.shift = sample_rate // FRAMES_PER_SECOND
        self.window = sample_rate // 40
        self.lead = (self.window - self.shift) // 2  # frame t starts at sample t * shift - lead
        self.fft_size = 1 << (self.window - 1).bit_length()
        povey = torch.hann_window(self.window, periodic=False, dtype=torch.float64) ** 0.85
        self.register_buffer("taper", povey.float(), persistent=False)
        self.register_buffer("filters", _mel_filters(sample_rate, self.fft_size), persistent=False)

    def num_frames(self, num_samples: int) -> int:
        return (num_samples + self.shift // 2) // self.shift

    def forward(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Samples [B, N] in [-1, 1] and their counts [B], to features [B, T, 80] and their counts.

        Each utterance is mirrored at its own end, so its features do not depend on the batch.
        """
        frames = self.num_frames(samples.shape[1])
        frame_lengths = (lengths + self.shift // 2) // self.shift
        if frames == 0:
            return samples.new_zeros(len(samples), 0, NUM_BINS), frame_lengths
        before = torch.arange(-self.lead, 0, device=samples.device).expand(len(samples), -1)
        after = lengths[:, None] + torch.arange(self.window, device=samples.device)
        extended = torch.cat([_mirrored(samples, lengths, before), F.pad(samples, (0, self.window))], dim=1)
        extended.scatter_(1, after + self.lead, _mirrored(samples, lengths, after))
        features = self.of_windows(extended.unfold(1, self.window, self.shift)[:, :frames])
        return features.masked_fill_(~length_mask(frame_lengths, frames)[..., None], PADDING), frame_lengths

    def of_windows(self, windows: Tensor) -> Tensor:
        """[..., window] samples to [..., 80] features."""
        windows = windows - windows.mean(-1, keepdim=True)
        previous = torch.cat([windows[..., :1], windows[..., :-1]], dim=-1)
        spectrum = torch.fft.rfft(windows.sub_(previous, alpha=0.97).mul_(self.taper), self.fft_size)
        power = spectrum.real.square() + spectrum.imag.square()
        with torch.autocast(power.device.type, enabled=False):
            energies = power @ self.filters
        return energies.clamp_(min=torch.finfo(torch.float32).eps).log_()


def _mirrored(samples: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
    period = 2 * lengths[:, None].clamp(min=1)
    positions = positions % period
    return samples.gather(1, torch.minimum(positions, period - 1 - positions))


def _mel_filters(sample_rate: int, fft_size: int) -> Tensor:
    """[fft_size / 2 + 1, 80] triangles from 20 Hz to 400 Hz below the Nyquist frequency."""
    low, high = math.log1p(20 / 700), math.log1p((sample_rate / 2 - 400) / 700)
    corners, spacing = torch.linspace(low, high, NUM_BINS + 2, dtype=torch.float64), (high - low) / (NUM_BINS + 1)
    mels = torch.log1p(torch.fft.rfftfreq(fft_size, 1 / sample_rate, dtype=torch.float64) / 700)
    return (1 - (mels[:, None] - corners[1:-1]).abs() / spacing).clamp(min=0).float()
