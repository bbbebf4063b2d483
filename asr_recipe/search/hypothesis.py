"""A hypothesis's tokens as a chain of runs. Hypotheses share their past, so extending one takes constant time."""

import numpy as np

EMISSION = np.dtype([("token", np.int64), ("frame", np.int64), ("log_prob", np.float32)])

# A run of packed `EMISSION`s, and the hypothesis before it. Unlike a class, plain tuples are left alone by Python's
# garbage collector, whose pauses would otherwise grow with all that a server's streams have heard.
Hypothesis = tuple[bytes, "Hypothesis | None"]
EMPTY: Hypothesis = b"", None


def emissions(hypothesis: Hypothesis, after: Hypothesis | None = None) -> np.ndarray:
    """From the start, or from an earlier link of its chain."""
    runs = []
    link: Hypothesis | None = hypothesis
    while link is not None and link is not after:
        run, link = link
        runs.append(run)
    return np.frombuffer(b"".join(reversed(runs)), EMISSION)


def last_frame(hypothesis: Hypothesis) -> int:
    """That of its last token, which it must have."""
    return np.frombuffer(hypothesis[0], EMISSION).item(-1)[1]
