"""Reference word times from a CTM file."""

from collections import defaultdict
from pathlib import Path

from asr_recipe.data.corpora.rows import numbered_lines
from asr_recipe.errors import UserError


def read_word_times(path: Path) -> dict[str, list[tuple[str, float, float]]]:
    """(word, start, duration) by utterance id, in order of time. Times are seconds into the utterance."""
    words = defaultdict(list)
    for origin, line in numbered_lines(path):
        if line and not line.startswith(";;"):
            try:
                id, _, start, duration, word, *_ = line.split()
                words[id].append((word, float(start), float(duration)))
            except ValueError as error:
                raise UserError(f"{origin}: expected CTM's 'utterance channel start duration word'") from error
    return {id: sorted(times, key=lambda word: word[1]) for id, times in words.items()}
