"""How much context a causal encoder gets, and the state that it carries from chunk to chunk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

# Named tensors, batch first, all zeros at the start of a stream. The encoder replaces the entries as it runs.
State = dict[str, Tensor]


@dataclass(frozen=True)
class Chunking:
    """In 50 Hz frames, so a size of 16 is 320 ms. A frame sees its whole chunk and `left_context` frames before it.

    Without a state both may be 0-dim tensors, so that one graph serves every chunking.
    """

    size: int
    left_context: int = -1  # -1 is unlimited; otherwise rounded down to whole chunks, at least one


@dataclass(frozen=True)
class Caches:
    """One module's view of the state. Without a state there is no past, and nothing is kept."""

    state: State | None = None
    prefix: str = ""

    def within(self, name: str) -> "Caches":
        return Caches(self.state, f"{self.prefix}{name}.")

    @contextmanager
    def apart(self, name: str) -> Iterator["Caches"]:
        """Like `within`, but the view does not show its place, so that one compiled layer serves all its like."""
        if self.state is None:
            yield Caches()
            return
        prefix = f"{self.prefix}{name}."
        own = {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}
        yield Caches(own)
        self.state.update({prefix + key: value for key, value in own.items()})

    def with_past(self, name: str, rows: Tensor) -> Tensor:
        """The cached rows and then the new `rows` [B, T, C], of which the latest become the cache."""
        if self.state is None:
            return rows
        cache = self.state[self.prefix + name]
        joined = torch.cat([cache.to(rows.dtype), rows], dim=1)
        self.state[self.prefix + name] = joined[:, rows.shape[1] :].to(cache.dtype)
        return joined
