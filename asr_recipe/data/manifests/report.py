"""The data report: what each set holds, and every utterance that cannot be used, with the cause."""

from bisect import bisect_right
from collections import Counter
from itertools import pairwise
from typing import Any

from asr_recipe.data.corpora.listing import Utterance
from asr_recipe.data.manifests.screening import UtteranceSet
from asr_recipe.data.manifests.splits import shared_audio

HISTOGRAM_EDGES = [0, 0.5, 1, 2, 4, 8, 12, 16, 20, 30, 60]  # seconds
BAR_WIDTH = 40

Report = dict[str, Any]


def make_report(sets: list[UtteranceSet], sample_rate: int, missing_parts: list[str]) -> Report:
    shared = [
        {
            "set": held.name,
            "id": utterance.id,
            "audio": utterance.audio,
            "training_id": trained.id,
            "training_audio": trained.audio,
        }
        for held, utterance, trained in shared_audio(sets)
    ]
    return {
        "sample_rate": sample_rate,
        "missing_parts": missing_parts,
        "sets": {each.name: _describe(each) for each in sets if each.utterances or each.role != "unassigned"},
        "shared_audio": shared,
    }


def _describe(utterances: UtteranceSet) -> Report:
    usable = utterances.usable()
    readable = [(utterance, utterance.info) for utterance in usable if utterance.info]
    bins = Counter(bisect_right(HISTOGRAM_EDGES, utterance.duration) - 1 for utterance in usable)
    labels = [*(f"{a}-{b} s" for a, b in pairwise(HISTOGRAM_EDGES)), f"{HISTOGRAM_EDGES[-1]} s up"]
    unusable = [(utterance, *utterance.problem) for utterance in utterances.utterances if utterance.problem]
    return {
        "role": utterances.role,
        "note": utterances.note,
        **_amount(usable),
        "speakers": len({utterance.speaker for utterance in usable} - {None}),
        "sample_rates": {str(rate): n for rate, n in sorted(Counter(i.sample_rate for _, i in readable).items())},
        "downmixed": sum(info.channels > 1 and utterance.channel is None for utterance, info in readable),
        "empty_transcripts": sum(not utterance.text for utterance in usable if utterances.role != "noise"),
        "with_features": sum(utterance.feature_file is not None for utterance in usable),
        "durations": {label: bins[index] for index, label in enumerate(labels)},
        "reasons": {
            reason: _amount([utterance for utterance, its_reason, _ in unusable if its_reason == reason])
            for reason in sorted({reason for _, reason, _ in unusable})
        },
        "unusable": [
            {"id": u.id, "origin": u.origin, "reason": reason, "detail": detail, "kept": utterances.keeps(u)}
            for u, reason, detail in unusable
        ],
    }


def _amount(utterances: list[Utterance]) -> Report:
    return {"utterances": len(utterances), "hours": round(sum(u.duration for u in utterances) / 3600, 6)}


def summary(report: Report) -> list[str]:
    """One line for each set."""
    lines = []
    for name, facts in report["sets"].items():
        resampled = sum(count for rate, count in facts["sample_rates"].items() if int(rate) != report["sample_rate"])
        remarks = {
            "speakers": facts["speakers"],
            f"resampled to {report['sample_rate']} Hz": resampled,
            "downmixed to mono": facts["downmixed"],
            "with empty transcripts": facts["empty_transcripts"],
            "with their own features": facts["with_features"],
            "unusable": len(facts["unusable"]),
        }
        counted = "".join(f", {count} {remark}" for remark, count in remarks.items() if count)
        note = f" ({facts['note']})" if facts["note"] else ""
        if facts["role"] == "unassigned":
            lines.append(f"transcript: {len(facts['unusable'])} lines without audio")
        else:
            unit = "files" if facts["role"] == "noise" else "utterances"
            lines.append(f"{name}: {facts['utterances']} {unit}, {facts['hours']:.2f} h{counted}{note}")
    return lines


def warnings(report: Report) -> list[str]:
    """What makes scores mean less than they seem to."""
    lines = []
    if report["missing_parts"]:
        lines.append(f"The corpus is partial. Missing: {', '.join(report['missing_parts'])}")
    for name, count in Counter(shared["set"] for shared in report["shared_audio"]).items():
        lines.append(f"{count} utterances of {name} share their audio with training data, so its scores are too good")
    return lines


def describe_unusable(entry: Report) -> str:
    parts = [entry["origin"], entry["id"], entry["reason"], entry["detail"]]
    return ": ".join(filter(None, parts)) + (" (kept and scored)" if entry["kept"] else "")


def as_text(report: Report) -> str:
    lines = ["Data report", "", *summary(report), *warnings(report)]
    for name, facts in report["sets"].items():
        lines += ["", f"== {name} =="]
        lines += [f"{rate} Hz: {count} utterances" for rate, count in facts["sample_rates"].items()]
        if most := max(facts["durations"].values()):
            lines.append("Durations:")
            for label, count in facts["durations"].items():
                lines.append(f"  {label:>9} {count:>8} {'#' * round(BAR_WIDTH * count / most)}".rstrip())
        for reason, amount in facts["reasons"].items():
            lines.append(f"Unusable, {reason}: {amount['utterances']} utterances, {amount['hours']:.4f} h known")
    if report["shared_audio"]:
        lines += ["", "== Audio shared with training data =="]
        line = "{set}: {id} ({audio}) is trained on as {training_id} ({training_audio})"
        lines += [line.format(**shared) for shared in report["shared_audio"]]
    for name, facts in report["sets"].items():
        if facts["unusable"]:
            lines += ["", f"== Unusable in {name} ==", *map(describe_unusable, facts["unusable"])]
    return "\n".join(lines) + "\n"
