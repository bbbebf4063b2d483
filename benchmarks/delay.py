"""The table and plot of WER against emission delay, from finished causal experiments whose test set has word times.

python -m benchmarks.delay EXP... --plot docs/delay.svg
"""

import argparse
import json
from pathlib import Path

from omegaconf import OmegaConf

COLOURS = {"none": "#555555", "FastEmit": "#0072b2", "delay penalty": "#d55e00"}
LEFT, RIGHT, TOP, BOTTOM = 60, 520, 20, 260


def read(exp: Path) -> tuple[str, float, dict]:
    """The option, its strength, and the first test set's greedy result."""
    loss = OmegaConf.load(exp / "config.yaml").loss
    option = "FastEmit" if loss.fastemit else "delay penalty" if loss.delay_penalty else "none"
    return (
        option,
        loss.fastemit or loss.delay_penalty,
        next(iter(json.loads((exp / "results.json").read_text()).values()))["greedy"],
    )


def plot(runs: list[tuple[str, float, dict]]) -> str:
    delays = [result["delay"]["mean_ms"] for _, _, result in runs]
    low, high = min(delays) // 100 * 100, max(delays) // 100 * 100 + 100
    worst = int(max(result["wer"] for _, _, result in runs)) // 2 * 2 + 2

    def at(delay: float, wer: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * (delay - low) / (high - low), 1), round(
            BOTTOM - (BOTTOM - TOP) * wer / worst, 1
        )

    def text(x: float, y: float, words: object, more: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="middle" {more}>{words}</text>'

    parts = ['<rect width="580" height="305" fill="white"/>', text(290, 297, "mean delay after the end of a word, ms")]
    parts.append(text(-140, 20, "WER, %", 'transform="rotate(-90)"'))
    parts += [text(at(delay, 0)[0], BOTTOM + 18, delay) for delay in range(low, high + 1, 100)]
    for wer in range(0, worst + 1, 2):
        parts += [f'<path d="M{LEFT} {at(0, wer)[1]}H{RIGHT}" stroke="#ddd"/>', text(LEFT - 16, at(0, wer)[1] + 4, wer)]
    for option, strength, result in runs:
        x, y = at(result["delay"]["mean_ms"], result["wer"])
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{COLOURS[option]}"/>')
        parts.append(text(x, y - 9, f"{option} {strength or ''}", f'fill="{COLOURS[option]}"'))
    header = '<svg xmlns="http://www.w3.org/2000/svg" width="580" height="305" font-family="sans-serif" font-size="12">'
    return "\n".join([header, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    runs = sorted(map(read, args.experiments), key=lambda run: (list(COLOURS).index(run[0]), run[1]))
    print(
        "| Trained with | WER, % | Mean delay, ms | Median | 90th percentile | Last word |\n|---|---|---|---|---|---|"
    )
    for option, strength, result in runs:
        delays = (result["delay"][f"{name}_ms"] for name in ("mean", "median", "p90", "last_word"))
        print(
            f"| {option}{f' {strength}' if strength else ''} | {result['wer']:.1f} | {' | '.join(map(str, delays))} |"
        )
    if args.plot:
        args.plot.write_text(plot(runs))


if __name__ == "__main__":
    main()
