"""Decide which utterances can be used, which are held out, and which share audio with training."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from asr_recipe.data.corpora.listing import BAD_LINE, BLANK_LINE, DUPLICATE, NO_AUDIO, NO_TEXT, Utterance
from asr_recipe.data.cuts import without_speed_mark
from asr_recipe.data.manifests.audio_checks import AudioInfo, file_state
from asr_recipe.errors import require
from asr_recipe.files import key_of

OVERSHOOT_SECONDS = 0.5  # segments may end this far past their file, as in Kaldi
HELD_OUT_SHARE, HELD_OUT_SECONDS = 0.05, 3600.0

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


def info_of(utterance: Utterance, checks: Checks) -> AudioInfo | None:
    info = checks.get(utterance.audio or "")
    return info if isinstance(info, AudioInfo) else None


def screen(utterances: UtteranceSet, checks: Checks) -> None:
    """Give every utterance its duration, an id of its own, and its problem if it has one."""
    first_with: dict[object, Utterance] = {}
    for utterance in utterances.utterances:
        problem = _measure(utterance, checks, needs_audio=utterances.is_scored)
        utterance.problem = utterance.problem or problem or ((NO_TEXT, "") if utterance.text is None else None)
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
    if (info := info_of(utterance, checks)) is None:
        if utterance.feature_file and not needs_audio:
            return None if file_state(utterance.feature_file) else ("missing features", utterance.feature_file)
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


def hold_out(training: list[UtteranceSet], checks: Checks) -> UtteranceSet:
    """Move about 5% of the training audio, at most an hour, to a dev set. The same data always gives the same split.

    Whole speakers go if they are small enough, else whole recordings, else utterances.
    """
    usable = (utterance for source in training for utterance in source.usable())
    originals = [u for u in usable if without_speed_mark(u.id) == u.id and info_of(u, checks)]
    require(len(originals) > 1, "corpus.train has too few utterances with audio to hold some out: set corpus.dev")
    target = min(HELD_OUT_SHARE * sum(utterance.duration for utterance in originals), HELD_OUT_SECONDS)
    limit = max(min(2.5 * target, HELD_OUT_SECONDS), min(utterance.duration for utterance in originals))
    groupings: dict[str, Callable[[Utterance], str]] = {
        "speakers": lambda u: without_speed_mark(u.speaker or ""),
        "recordings": lambda u: u.audio or "",
        "utterances": lambda u: without_speed_mark(u.id),
    }
    for unit, group_of in groupings.items():
        chosen = _choose_groups(originals, group_of, target, limit)
        dev = [utterance for utterance in originals if group_of(utterance) in chosen]
        note = f"held out of training: {len(chosen)} of its {unit}"
        if sum(utterance.duration for utterance in dev) >= target / 2:
            break
    held_ids = {utterance.id for utterance in dev}
    for source in training:  # speed-perturbed copies of held-out audio leave too
        source.utterances = [
            u
            for u in source.utterances
            if u.problem or not (group_of(u) in chosen or (u.id != (id := without_speed_mark(u.id)) and id in held_ids))
        ]
    return UtteranceSet("dev", "dev", dev, note)


def _choose_groups(
    utterances: list[Utterance], group_of: Callable[[Utterance], str], target: float, limit: float
) -> set[str]:
    groups = defaultdict(list)
    for utterance in utterances:
        groups[group_of(utterance)].append(utterance)
    chosen, total = set(), 0.0
    # Ordered by a hash of ids, not paths, so that moving the corpus keeps the split.
    for name in sorted(groups, key=lambda name: key_of(min(utterance.id for utterance in groups[name]))):
        seconds = sum(utterance.duration for utterance in groups[name])
        if name and total < target and total + seconds <= limit:
            chosen.add(name)
            total += seconds
    return chosen


def shared_audio(sets: list[UtteranceSet], checks: Checks) -> Iterable[tuple[UtteranceSet, Utterance, Utterance]]:
    """(scored set, its utterance, a training utterance) wherever both cover the same samples, in any file."""
    scored = defaultdict(list)
    for held in (candidate for candidate in sets if candidate.is_scored):
        for utterance in held.utterances:
            if info := info_of(utterance, checks):
                scored[info.digest].append((held, utterance))
    for trained in (utterance for source in sets if source.role == "train" for utterance in source.usable()):
        info = info_of(trained, checks)
        for held, utterance in scored.get(info.digest, []) if info else []:
            overlap = min(trained.end or 0, utterance.end or 0) - max(trained.start, utterance.start)
            channels = {trained.channel, utterance.channel}
            if overlap > 0.01 and (None in channels or len(channels) == 1):  # rounded neighbours may just touch
                yield held, utterance, trained
