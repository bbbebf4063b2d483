"""The report's pictures, as inline SVG whose colours come from the page's style sheet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

_FRAME_SECONDS = 0.04
_MAX_POINTS = 250
_MAX_CELLS = 4000
_MAX_TOKEN_LABELS = 60


@dataclass(frozen=True)
class LatticePicture:
    """One utterance's transducer lattice. Row u is the state in which u tokens have been emitted."""

    utterance: str
    tokens: Sequence[str]
    occupancy: np.ndarray  # [tokens + 1, frames]: the probability that the alignment passes through each node
    band_starts: np.ndarray  # [frames]: the first row that pruning keeps
    band_width: int


def line_chart(title: str, series: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """Plot named (step, value) series. Values that span more than a factor of 20 get a logarithmic axis."""
    left, right, top, bottom = 52, 340, 28, 190
    curves = {name: _thinned(np.array(points, dtype=float)) for name, points in series.items()}
    steps, values = np.concatenate(list(curves.values())).T
    if logarithmic := values.min() > 0 and values.max() > 20 * values.min():
        exponents = range(math.floor(math.log10(values.min())), math.ceil(math.log10(values.max())) + 1)
        y_ticks = [10.0**exponent for exponent in exponents]
    else:
        y_ticks = _ticks(values.min(), values.max())
    x_ticks = _ticks(0, steps.max())
    warp = np.log10 if logarithmic else np.asarray

    def x_of(step: float) -> float:
        return float(np.interp(step, [x_ticks[0], x_ticks[-1]], [left, right]))

    def y_of(value: float) -> float:
        return float(np.interp(warp(value), warp([y_ticks[0], y_ticks[-1]]), [bottom, top]))

    parts = [_text(left, 14, title, "start", "title"), _text((left + right) / 2, bottom + 30, "step")]
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{left} {y_of(tick):.1f}H{right}"/>')
        parts.append(_text(left - 6, y_of(tick) + 4, _short(tick), "end"))
    parts += [_text(x_of(tick), bottom + 15, _short(tick)) for tick in x_ticks]
    for index, (name, curve) in enumerate(curves.items()):
        colour = "train" if name == "train" else "dev"
        points = " ".join(f"{x_of(step):.1f},{y_of(value):.1f}" for step, value in curve)
        parts.append(f'<polyline class="{colour}" points="{points}"/>')
        parts.append(f'<circle class="{colour}" cx="{x_of(curve[-1, 0]):.1f}" cy="{y_of(curve[-1, 1]):.1f}" r="2.5"/>')
        parts.append(_text(right - 44 * (len(curves) - 1 - index), 14, name, "end", colour))
    return _svg(360, bottom + 36, f"{title} by training step", parts)


def lattice_chart(lattice: LatticePicture) -> str:
    """Occupancy as shading, time to the right and tokens upwards, with the outline of the pruning band."""
    rows, frames = lattice.occupancy.shape
    left, top, width, height = 84, 8, 980, 12 * min(max(rows, 12), _MAX_TOKEN_LABELS)
    occupancy = np.nan_to_num(lattice.occupancy).clip(0, 1)
    strongest = np.argsort(-occupancy, axis=None, kind="stable")[:_MAX_CELLS]
    cells = "".join(
        f'<path d="M{frame} {row}h1v1h-1z" opacity="{occupancy[row, frame]:.2f}"/>'
        for row, frame in zip(*np.unravel_index(strongest, occupancy.shape))
        if occupancy[row, frame] >= 0.01
    )
    starts = [int(start) for start in lattice.band_starts]
    lower = "".join(f"V{start}h1" for start in starts)
    upper = "".join(f"V{min(start + lattice.band_width, rows)}h-1" for start in reversed(starts))
    to_page = f"translate({left} {top + height}) scale({width / frames:.5f} {-height / rows:.5f})"
    parts = [
        f'<rect class="grid" x="{left}" y="{top}" width="{width}" height="{height}"/>',
        f'<g transform="{to_page}"><path class="band" d="M0 {starts[0]}{lower}{upper}z"/>',
        f'<g class="cells">{cells}</g></g>',
        _text(left + width / 2, top + height + 32, "seconds"),
    ]
    for row in range(1, rows, math.ceil(rows / _MAX_TOKEN_LABELS)):
        parts.append(_text(left - 6, top + height * (1 - (row + 0.5) / rows) + 4, lattice.tokens[row - 1], "end"))
    seconds = frames * _FRAME_SECONDS
    ticks = [tick for tick in _ticks(0, seconds, 10) if tick <= seconds]
    parts += [_text(left + width * tick / seconds, top + height + 16, _short(tick)) for tick in ticks]
    return _svg(left + width + 16, top + height + 38, f"Lattice of {lattice.utterance}", parts)


def _thinned(points: np.ndarray) -> np.ndarray:
    """At most `_MAX_POINTS` rows in step order, each the mean of neighbours."""
    groups = np.array_split(points[np.argsort(points[:, 0], kind="stable")], min(len(points), _MAX_POINTS))
    return np.array([group.mean(axis=0) for group in groups])


def _ticks(low: float, high: float, most: int = 5) -> list[float]:
    """Round, evenly spaced values that enclose `low` and `high`."""
    rough = max(high - low, abs(high) / 100) / most or 1.0
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _short(value: float) -> str:
    return f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:.4g}"


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "tick") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
