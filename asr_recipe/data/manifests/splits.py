"""Keeping training and scored audio apart: the held-out dev set, and audio that is on both sides."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from asr_recipe.data.corpora.listing import Utterance
from asr_recipe.data.manifests.screening import UtteranceSet, settle_ids
from asr_recipe.data.prepared import HELD_OUT
from asr_recipe.data.speeds import without_speed_mark
from asr_recipe.errors import require
from asr_recipe.files import key_of

HELD_OUT_SHARE, HELD_OUT_SECONDS = 0.05, 3600.0
TOUCHING_SECONDS = 0.01  # neighbours with rounded times may overlap this much


def hold_out(training: list[UtteranceSet]) -> UtteranceSet:
    """Move about 5% of the training audio, at most an hour, to a dev set. The same data always gives the same split.

    Whole speakers go if they are small enough, else whole recordings, else utterances.
    """
    originals = [u for source in training for u in source.usable() if u.info and without_speed_mark(u.id) == u.id]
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
        held = [utterance for utterance in originals if group_of(utterance) in chosen]
        dev = UtteranceSet("dev", "dev", held, f"{HELD_OUT}: {len(chosen)} of its {unit}")
        if sum(utterance.duration for utterance in held) >= target / 2:
            break
    held_ids = {utterance.id for utterance in held}

    def leaves(utterance: Utterance) -> bool:
        original = without_speed_mark(utterance.id)
        return group_of(utterance) in chosen or (original != utterance.id and original in held_ids)

    for source in training:
        source.utterances = [u for u in source.utterances if u.problem or not leaves(u)]
    settle_ids(dev)  # they may come from several sources
    return dev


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


def shared_audio(sets: list[UtteranceSet]) -> Iterator[tuple[UtteranceSet, Utterance, Utterance]]:
    """(scored set, its utterance, a training utterance) wherever both cover the same samples, in any file."""
    scored = [(each, u, u.info) for each in sets if each.is_scored for u in each.utterances if u.info]
    trained: dict[str, dict[int | None, list[Utterance]]] = {info.digest: defaultdict(list) for _, _, info in scored}
    for utterance in (u for each in sets if each.role == "train" for u in each.usable()):
        if utterance.info and utterance.info.digest in trained:
            trained[utterance.info.digest][utterance.channel].append(utterance)
    timelines = {
        digest: {channel: _Timeline(spans) for channel, spans in channels.items()}
        for digest, channels in trained.items()
    }
    for each, utterance, info in scored:
        for channel, timeline in timelines[info.digest].items():
            same_channel = channel is None or utterance.channel in (None, channel)
            if same_channel and (other := timeline.overlapping(utterance)):
                yield each, utterance, other
                break


class _Timeline:
    """The utterances on one channel of one recording."""

    def __init__(self, utterances: list[Utterance]) -> None:
        ordered = sorted(utterances, key=lambda utterance: utterance.start)
        self.starts = [utterance.start for utterance in ordered]
        self.furthest = list(accumulate(ordered, _ends_later))  # of those that have started by each start

    def overlapping(self, utterance: Utterance) -> Utterance | None:
        earlier = bisect_left(self.starts, (utterance.end or 0) - TOUCHING_SECONDS)
        other = self.furthest[earlier - 1]
        return other if earlier and (other.end or 0) - utterance.start > TOUCHING_SECONDS else None


def _ends_later(one: Utterance, other: Utterance) -> Utterance:
    return other if (other.end or 0) > (one.end or 0) else one
