"""Edit distance and word alignment, in memory that grows only with the length of the text."""

from collections import defaultdict
from collections.abc import Sequence

import kaldialign
import numpy as np

GAP = ""  # no word is empty
_MAX_TABLE_CELLS = 1_000_000  # kaldialign fills a table of reference by hypothesis words


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    rises, falls = _last_column(reference, hypothesis)
    return len(hypothesis) + rises.bit_count() - falls.bit_count()


def align_words(reference: Sequence[str], hypothesis: Sequence[str]) -> list[tuple[str, str]]:
    """(reference word, hypothesis word) pairs with the fewest errors; `GAP` faces a deleted or inserted word.

    Kaldi's alignment, as in icefall. A long text is first cut where a best alignment passes (Hirschberg's method).
    """
    if len(reference) * len(hypothesis) <= _MAX_TABLE_CELLS or len(hypothesis) == 1:
        return kaldialign.align(reference, hypothesis, GAP)
    head, tail = hypothesis[: len(hypothesis) // 2], hypothesis[len(hypothesis) // 2 :]
    cut = int(np.argmin(_prefix_distances(reference, head) + _prefix_distances(reference[::-1], tail[::-1])[::-1]))
    return align_words(reference[:cut], head) + align_words(reference[cut:], tail)


def _prefix_distances(reference: Sequence[str], hypothesis: Sequence[str]) -> np.ndarray:
    """[len(reference) + 1]: from each prefix of the reference to the hypothesis."""
    rises, falls = _last_column(reference, hypothesis)
    return np.cumsum([len(hypothesis), *((rises >> i & 1) - (falls >> i & 1) for i in range(len(reference)))])


def _last_column(reference: Sequence[str], hypothesis: Sequence[str]) -> tuple[int, int]:
    """Where the distance table's last column rises by one, and where it falls, as a bit for each reference symbol.

    This is Myers' bit-parallel algorithm, on integers as long as the reference.
    """
    places: dict[str, int] = defaultdict(int)
    for index, symbol in enumerate(reference):
        places[symbol] |= 1 << index
    ones = (1 << len(reference)) - 1
    rises, falls = ones, 0
    for symbol in hypothesis:
        matches = places[symbol]
        same_as_diagonal = ((((matches & rises) + rises) ^ rises) | matches | falls) & ones
        above_left = (falls | ((same_as_diagonal | rises) ^ ones)) << 1 | 1
        below_left = (same_as_diagonal & rises) << 1
        rises = (below_left | ((same_as_diagonal | above_left) ^ ones)) & ones
        falls = above_left & same_as_diagonal
    return rises, falls
