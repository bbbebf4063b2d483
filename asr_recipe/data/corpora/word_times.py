"""Reference word times from a CTM file."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from asr_recipe.data.corpora.listing import Utterance
from asr_recipe.data.corpora.rows import numbered_lines
from asr_recipe.errors import UserError, require


def add_word_times(path: Path, utterances: Iterable[Utterance]) -> None:
    """Give each utterance that the file names its words, in order of time."""
    words = defaultdict(list)
    for origin, line in numbered_lines(path):
        if line and not line.startswith(";;"):
            try:
                id, _, start, duration, word, *_ = line.split()
                words[id].append((word, float(start), float(duration)))
            except ValueError as error:
                raise UserError(f"{origin}: expected CTM's 'utterance channel start duration word'") from error
    timed = [utterance for utterance in utterances if utterance.id in words]
    require(
        timed,
        f"{path}: none of the ids in its first column is an utterance of the corpus. "
        "It must name utterances, not recordings, and count time from each utterance's start",
    )
    for utterance in timed:
        utterance.words = sorted(words[utterance.id], key=lambda word: word[1])
