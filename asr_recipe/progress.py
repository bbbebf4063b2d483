"""Progress bars that suit both a terminal and a log file."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """A tqdm bar that stays silent for quick steps and writes rarely when it is not on a terminal."""
    interval = 0.2 if sys.stderr.isatty() else 15.0
    return tqdm(items, desc=label, delay=2.0, mininterval=interval, maxinterval=30.0, dynamic_ncols=True, **options)
