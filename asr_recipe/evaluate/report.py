"""Stage 6's report: one HTML file that needs no scripts and no network, of bounded size however large the test set."""

import heapq
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from string import Template

from asr_recipe.evaluate.charts import LatticePicture, lattice_chart, line_chart
from asr_recipe.evaluate.edits import GAP
from asr_recipe.evaluate.latency import Latency
from asr_recipe.evaluate.scoring import Score, UtteranceScore, name_some, percent
from asr_recipe.files import write_text

_ROWS = 12  # of each list of the worst or commonest
_MAX_WORDS = 150  # shown of one utterance
_DURATION_EDGES = (0, 1, 2, 4, 8, 15, 30, 60)


@dataclass(frozen=True)
class SetResults:
    """One test set. The errors of its first method are shown in detail."""

    name: str
    scores: Mapping[str, Score]  # by method
    speakers: Mapping[str, str | None] = field(default_factory=dict)  # by utterance id, where known
    durations: Mapping[str, float] = field(default_factory=dict)  # seconds by utterance id, where known
    latencies: Mapping[str, Latency] = field(default_factory=dict)  # by method, where measured


@dataclass(frozen=True)
class ReportData:
    title: str
    test_sets: Sequence[SetResults]
    missing_parts: Sequence[str] = ()  # not empty for a partial corpus
    history: Sequence[Mapping[str, float]] = ()  # a row for each logged step: "step", "train/loss", "dev/wer", ...
    lattice: LatticePicture | None = None


def write_report(path: Path, data: ReportData) -> None:
    sections = [
        _partial_corpus(data.missing_parts),
        _results(data.test_sets),
        _latencies(data.test_sets),
        _curves(data.history),
        *(_errors(test_set) for test_set in data.test_sets if test_set.scores),
        _lattice(data.lattice) if data.lattice else "",
    ]
    page = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    write_text(path, page.substitute(title=escape(data.title), body="\n".join(filter(None, sections))))


def _partial_corpus(missing_parts: Sequence[str]) -> str:
    if not missing_parts:
        return ""
    text = f"Missing: {name_some(missing_parts)}. These results cannot be compared with those of the whole corpus."
    return f'<p class="warning"><b>Partial corpus.</b> {escape(text)}</p>'


def _results(test_sets: Sequence[SetResults]) -> str:
    rows, notes = [], []
    for test_set in test_sets:
        for method, score in test_set.scores.items():
            low, high = score.wer_interval
            counts = score.substitutions, score.deletions, score.insertions, score.words, score.utterances
            rows.append([test_set.name, method, score.wer, f"{low:.2f} to {high:.2f}", score.cer, *counts])
            notes.append(f"Normalisation: {score.policy.describe()}.")
            if score.missing:
                notes.append(f"{test_set.name}: no transcript, counted as deletions: {name_some(score.missing)}.")
    rates = ["WER %", "95% interval", "CER %"]
    header = ["Test set", "Method", *rates, "Substitutions", "Deletions", "Insertions", "Words", "Utterances"]
    return "<h2>Results</h2>" + _table(header, rows, names=2) + "".join(map(_note, dict.fromkeys(notes)))


def _latencies(test_sets: Sequence[SetResults]) -> str:
    rows = [[s.name, method, *latency.as_dict().values()] for s in test_sets for method, latency in s.latencies.items()]
    header = ["Test set", "Method", "Correct words", "Mean ms", "Median ms", "90th percentile ms", "Last word ms"]
    return _section("Emission delay after the end of a word", header, rows, names=2)


def _curves(history: Sequence[Mapping[str, float]]) -> str:
    """One chart for each quantity, so that `train/loss` and `dev/loss` share one."""
    charts: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in history:
        for key, value in row.items():
            if "/" in key and isinstance(value, int | float) and math.isfinite(value):
                split, quantity = key.split("/", 1)
                charts[quantity][split].append((row["step"], value))
    for count in "left_out", "skipped", "utterances":  # worth a chart only if they ever change
        if len({value for series in charts.get(count, {}).values() for _, value in series}) == 1:
            del charts[count]
    first = [quantity for quantity in ("loss", "wer", "cer") if quantity in charts]
    pictures = [line_chart(quantity, charts[quantity]) for quantity in dict.fromkeys([*first, *charts])]
    return f"<h2>Training</h2>{_columns(pictures)}" if pictures else ""


def _errors(test_set: SetResults) -> str:
    method, score = next(iter(test_set.scores.items()))
    heading = f"<h2>Errors: {escape(test_set.name)}, {escape(method)}</h2>"
    wrong = [utterance for utterance in score.details if utterance.errors]
    if not wrong:
        return heading + "<p>No errors.</p>"
    worst = heapq.nlargest(_ROWS, wrong, key=lambda utterance: (utterance.errors, -utterance.words))
    legend = '<p class="note"><del>What was said</del> is above <ins>what was recognised</ins>.</p>'
    groups = _by_duration(score, test_set.durations), _by_speaker(score, test_set.speakers)
    differences = "".join(map(_difference, worst))
    return f"{heading}<h3>Most errors</h3>{legend}{differences}{_columns(_confusions(wrong))}{_columns(groups)}"


def _difference(utterance: UtteranceScore) -> str:
    pairs = utterance.alignment()
    words = [
        f"<span>{_word(said)}</span>"
        if said == heard
        else f"<span><del>{_word(said) or '–'}</del><ins>{_word(heard) or '–'}</ins></span>"
        for said, heard in pairs[:_MAX_WORDS]
    ]
    rest = f"<span>… ({len(pairs) - _MAX_WORDS} more)</span>" if len(pairs) > _MAX_WORDS else ""
    label = escape(f"{utterance.id}: {utterance.errors} wrong, {utterance.words} in the reference")
    return (
        f'<div class="utterance"><div class="note">{label}</div><div class="words">{"".join(words)}{rest}</div></div>'
    )


def _confusions(wrong: list[UtteranceScore]) -> list[str]:
    pairs = Counter(pair for utterance in wrong for pair in utterance.alignment() if pair[0] != pair[1]).most_common()
    substituted = [[said, heard, count] for (said, heard), count in pairs if GAP not in (said, heard)]
    deleted = [[said, count] for (said, heard), count in pairs if heard == GAP]
    inserted = [[heard, count] for (said, heard), count in pairs if said == GAP]
    return [
        _section("Commonest substitutions", ["Said", "Recognised", "Times"], substituted[:_ROWS], names=2),
        _section("Commonest deletions", ["Said", "Times"], deleted[:_ROWS]),
        _section("Commonest insertions", ["Recognised", "Times"], inserted[:_ROWS]),
    ]


def _by_duration(score: Score, durations: Mapping[str, float]) -> str:
    labels = [f"{low} to {high} s" for low, high in pairwise(_DURATION_EDGES)]
    labels.append(f"{_DURATION_EDGES[-1]} s or more")
    groups = {name: labels[bisect_right(_DURATION_EDGES, seconds) - 1] for name, seconds in durations.items()}
    rows = sorted(_group_rates(score, groups), key=lambda row: labels.index(row[0]))
    return _section("By duration", ["Duration", "Utterances", "Words", "WER %"], rows)


def _by_speaker(score: Score, speakers: Mapping[str, str | None]) -> str:
    rows = sorted(_group_rates(score, speakers), key=lambda row: -row[-1])
    title = "By speaker" + (f": the worst {_ROWS} of {len(rows):,}" if len(rows) > _ROWS else "")
    return _section(title, ["Speaker", "Utterances", "Words", "WER %"], rows[:_ROWS])


def _group_rates(score: Score, group_of: Mapping[str, str | None]) -> list[tuple[str, int, int, float]]:
    groups = defaultdict(list)
    for utterance in score.details:
        if group := group_of.get(utterance.id):
            groups[group].append((utterance.words, utterance.errors))
    totals = {group: [sum(column) for column in zip(*counts)] for group, counts in groups.items()}
    return [(group, len(groups[group]), words, percent(errors, words)) for group, (words, errors) in totals.items()]


def _lattice(lattice: LatticePicture) -> str:
    caption = (
        f"{lattice.utterance}. Blue is the probability that the alignment passes through a node. Orange outlines the "
        f"{lattice.band_width} rows a frame that the pruned loss computes; blue outside it is lost to pruning."
    )
    return f"<h2>Lattice</h2>{_note(caption)}{lattice_chart(lattice)}"


def _section(title: str, header: list[str], rows: Sequence[Sequence[object]], names: int = 1) -> str:
    return f"<div><h3>{escape(title)}</h3>{_table(header, rows, names)}</div>" if rows else ""


def _table(header: list[str], rows: Sequence[Sequence[object]], names: int) -> str:
    """The first `names` columns are aligned left, and the figures after them right."""

    def line(tag: str, cells: Sequence[object]) -> str:
        starts = [f'<{tag} class="name">'] * names + [f"<{tag}>"] * (len(cells) - names)
        return "<tr>" + "".join(f"{start}{_cell(cell)}</{tag}>" for start, cell in zip(starts, cells)) + "</tr>"

    return f'<div class="table"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
    return "–" if value is None else _word(str(value))


def _word(word: str) -> str:
    """Escaped, and cut short: a "word" of Thai can be a whole transcript."""
    return escape(word if len(word) <= 60 else word[:59] + "…")


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _columns(parts: Iterable[str]) -> str:
    return f'<div class="columns">{"".join(parts)}</div>'
