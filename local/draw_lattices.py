"""Run the examples in docs/lattice.md and draw its pictures from their numbers. Call it from the checkout's root."""

import itertools
import math
import re
from pathlib import Path

import torch

import asr_recipe.loss as k2
from asr_recipe.loss.lattice import lattice

# Mid-tones on no background, so that one picture serves light and dark pages.
INK, BLANK, TOKEN, BAND = "#757d88", "#2f7de1", "#cf5f0a", "#2da44e"


def text(x, y, words, colour=INK, anchor="middle"):
    return f'<text x="{x:.0f}" y="{y + 5:.0f}" fill="{colour}" text-anchor="{anchor}">{words}</text>'


def node(x, y, radius, words="", colour=INK):
    ring = f'<circle cx="{x}" cy="{y}" r="{radius}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
    return ring + (text(x, y, words, colour) if words else "")


def arrow(start, end, occupancy, colour, gap):
    """Between two nodes of radius `gap`."""
    (x, y), length, half = start, math.dist(start, end) - gap, 0.4 + 4 * occupancy
    outline = f"M{gap} {half:.1f}H{length - 11:.0f}v4L{length:.0f} 0l-11 {-half - 4:.1f}v4H{gap}z"
    angle = math.degrees(math.atan2(end[1] - y, end[0] - x))
    return f'<path d="{outline}" fill="{colour}" transform="translate({x} {y}) rotate({angle:.0f})"/>'


def ctc_picture(frames):
    symbols, names = [0, 1, 0, 2, 0], "∅a∅b∅"
    # One more frame, with only a free blank, gathers the paths that end on b and those that end on the last blank.
    scores = torch.cat([frames, torch.tensor([[1.0, 0, 0]])]).log()[:, symbols]
    arcs = torch.nn.functional.pad(scores, (0, 2), value=-math.inf).unfold(1, 3, 1).clone()
    arcs[:, ::2, 2] = -math.inf  # only a blank between two tokens can be skipped
    [occupancy] = lattice(arcs[None], torch.tensor([4]), torch.tensor([4]), False, None, "native")[1]

    def place(frame, state):
        return 205 + 145 * frame, 262 - 58 * state

    yield node(*place(-1, 0), 24, "start")
    for frame in range(3):
        yield text(place(frame, 0)[0], 305, f"frame {frame}")
        for state, symbol in enumerate(symbols):
            colour = TOKEN if symbol else BLANK
            sources = {state - move: float(occupancy[frame, state - move, move]) for move in range(min(3, state + 1))}
            for source, share in sources.items():
                yield arrow(place(frame - 1, source), place(frame, state), share, colour, 27) if share else ""
            used = any(sources.values())
            circle = node(*place(frame, state), 24, f"{names[state]} {frames[frame, symbol]:.1f}", colour)
            yield circle if used else f'<g opacity="0.35">{circle}</g>'


def transducer_picture(logits, tokens):
    px, py = k2.get_rnnt_logprobs_joint(logits, tokens[None], 0)
    _, ([up], [right]) = k2.mutual_information_recursion(px, py, return_grad=True)

    def place(frame, count):
        return 165 + 165 * frame, 250 - 105 * count

    yield node(*place(2, 2), 20, "end")
    for frame, count in itertools.product(range(2), range(3)):
        x, y = place(frame, count)
        yield node(x, y, 20, "" if frame or count else "start")
        yield text(x, 295, f"frame {frame}") if count == 0 else ""
        yield text(100, y, ("no tokens", "after a", "after ab")[count], anchor="end") if frame == 0 else ""
        if right[count, frame]:
            yield arrow((x, y), place(frame + 1, count), right[count, frame], BLANK, 23)
            yield text(x + 78, y - 17, f"∅ {py[0, count, frame].exp():.1f}", BLANK)
        if count < 2:
            yield arrow((x, y), place(frame, count + 1), up[count, frame], TOKEN, 23)
            yield text(x - 12, y - 50, f"{'ab'[count]} {px[0, count, frame].exp():.1f}", TOKEN, "end")


def pruning_picture(up, right, ranges):
    (counts, frames), step = right.shape, 24
    for frame, window in enumerate(ranges.tolist()):
        x, height = 70 + step * frame, step * len(window)
        box = f'x="{x - step // 2}" y="{290 - step * window[-1] - step // 2}" width="{step}" height="{height}"'
        yield f'<rect {box} fill="{BAND}" opacity="0.2"/>'
        yield text(x, 318, frame) if frame % 4 == 0 else ""
    for frame, count in itertools.product(range(frames), range(counts)):
        x, y = 70 + step * frame, 290 - step * count
        yield f'<circle cx="{x}" cy="{y}" r="1.5" fill="{INK}"/>'
        yield text(48, y, count, anchor="end") if frame == 0 and count % 2 == 0 else ""
        for shares, move, colour in (right, f"h{step}", BLANK), (up, f"v-{step}", TOKEN):
            if count < len(shares) and (share := shares[count, frame]) > 0.01:
                yield f'<path d="M{x} {y}{move}" stroke="{colour}" stroke-width="{8 * share:.1f}"/>'
    yield text(346, 340, "frame") + f'<g transform="rotate(-90)">{text(-158, 12, "tokens so far")}</g>'
    for row, (words, colour) in enumerate([("blank arcs", BLANK), ("token arcs", TOKEN), ("windows", BAND)]):
        yield text(665, 230 + 24 * row, words, colour, "start")


def pictures():
    """Each file's path and content."""
    page = {}
    exec("".join(re.findall(r"```python\n(.*?)```", Path("docs/lattice.md").read_text("utf-8"), re.DOTALL)), page)
    [up], [right] = page["occupancies"]
    for name, width, height, parts in (
        ("ctc", 540, 320, ctc_picture(page["frames"])),
        ("transducer", 540, 310, transducer_picture(page["logits"], page["ab"])),
        ("pruning", 750, 352, pruning_picture(up, right, page["ranges"][0])),
    ):
        size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
        yield Path(f"docs/lattice-{name}.svg"), "\n".join([start, *filter(None, parts), "</svg>\n"])


if __name__ == "__main__":
    for path, content in pictures():
        path.write_text(content, "utf-8")
