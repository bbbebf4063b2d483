"""Decide which utterances can be used, and give each an id of its own."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from asr_recipe.data.corpora.listing import DUPLICATE, NO_AUDIO, NO_TEXT, AudioInfo, Utterance
from asr_recipe.data.corpora.rows import BAD_LINE, BLANK_LINE
from asr_recipe.files import file_state

OVERSHOOT_SECONDS = 0.5  # segments may end this far past their file, as in Kaldi

Checks = Mapping[str, AudioInfo | str]  # by path: the file's description, or why it is unreadable


@dataclass
class UtteranceSet:
    """What becomes one manifest."""

    role: str
    name: str
    utterances: list[Utterance] = field(default_factory=list)
    note: str = ""

    @property
    def is_scored(self) -> bool:
        return self.role in ("dev", "test")

    def keeps(self, utterance: Utterance) -> bool:
        """Scored sets keep whatever has a transcript, so that unreadable audio counts as deletions."""
        return utterance.problem is None or (self.is_scored and utterance.text is not None and bool(utterance.id))

    def usable(self) -> list[Utterance]:
        return [utterance for utterance in self.utterances if utterance.problem is None]

    def is_mostly_unusable(self) -> bool:
        listed = sum(not u.problem or u.problem[0] != BLANK_LINE for u in self.utterances)
        usable = len(self.usable())
        return self.role != "unassigned" and (usable == 0 or (not self.is_scored and 2 * usable < listed))


def screen(utterances: UtteranceSet, checks: Checks) -> None:
    """Give every utterance what is known of its files, its duration, its id, and its problem if it has one."""
    state_of = cache(file_state)  # one feature file serves many cuts
    for utterance in utterances.utterances:
        checked = checks.get(utterance.audio or "")
        utterance.info = checked if isinstance(checked, AudioInfo) else None
        utterance.feature_state = state_of(utterance.feature_file) if utterance.feature_file else ""
        problem = _measure(utterance, checks, needs_audio=utterances.is_scored)
        utterance.problem = utterance.problem or problem or ((NO_TEXT, "") if utterance.text is None else None)
    settle_ids(utterances)


def settle_ids(utterances: UtteranceSet) -> None:
    """Mark the repeats of an id, or of a span if its id was made up, and number those that are kept."""
    first_with: dict[object, Utterance] = {}
    for utterance in utterances.utterances:
        utterance.id = "_".join(utterance.id.split())  # transcript files are "id text"
        if utterances.keeps(utterance):
            span = utterance.audio, utterance.channel, utterance.start, utterance.end
            first = first_with.setdefault(utterance.id if utterance.id_given else span, utterance)
            if first is not utterance and not utterance.problem:
                utterance.problem = DUPLICATE, f"first at {first.origin}"

    taken = {utterance.id for utterance in utterances.utterances}
    copies: dict[str, int] = defaultdict(int)
    for utterance in filter(utterances.keeps, utterances.utterances):
        id = utterance.id
        copies[id] += 1
        if copies[id] > 1:
            while f"{id}-{copies[id]}" in taken:
                copies[id] += 1
            utterance.id = f"{id}-{copies[id]}"


def _measure(utterance: Utterance, checks: Checks, needs_audio: bool) -> tuple[str, str] | None:
    """Settle the utterance's end and duration against its file, or say what is wrong."""
    start, end = utterance.start, utterance.end
    if not 0 <= start < (float("inf") if end is None else end):
        return BAD_LINE, f"it runs from {start:g} s to {end} s"
    if end is not None and utterance.cut is None:
        utterance.duration = end - start
    if (info := utterance.info) is None:
        if utterance.feature_file and not needs_audio:
            return None if utterance.feature_state else ("missing features", utterance.feature_file)
        if utterance.audio is None:
            return NO_TEXT if utterance.text is None else NO_AUDIO, ""
        return "unreadable audio" if file_state(utterance.audio) else "missing audio", str(checks[utterance.audio])
    if not 0 <= (utterance.channel or 0) < info.channels:
        return "no such channel", f"channel {utterance.channel}, but {utterance.audio} has {info.channels}, from 0"
    utterance.end = info.duration if end is None else min(end, info.duration)
    if (utterance.end - start) * info.sample_rate < 1 or (end or 0) > info.duration + OVERSHOOT_SECONDS:
        return "outside its recording", f"{start:g} s to {end} s, but {utterance.audio} lasts {info.duration:g} s"
    if utterance.cut is None:
        utterance.duration = round(utterance.end - start, 8)
    return None
