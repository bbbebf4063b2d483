"""Hotwords as an Aho-Corasick automaton that rewards each matched token, and takes it back if the match fails."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch

from asr_recipe.errors import require
from asr_recipe.files import read_text
from asr_recipe.search.automaton import ROOT, Automaton
from asr_recipe.text.policy import is_cjk
from asr_recipe.text.tokenizer import WORD_MARK, Tokenizer

_OWN_WEIGHT = re.compile(r"\s:\s*([-+]?\d*[.,]?\d+)\s*$")  # as in sherpa-onnx's files

Phrase = tuple[int, ...]


def load_hotwords(
    hotwords: str | Path | Sequence[str], tokenizer: Tokenizer, weight: float, device: torch.device
) -> Automaton:
    """From phrases, or a file with one on each line. A phrase may end in its own weight, as in `ZIPFORMER :2.5`."""
    if isinstance(hotwords, str | Path):
        require(Path(hotwords).exists(), f"{hotwords}: no such file. Hotwords are a file's path or a list of phrases")
        return _compiled(tuple(read_text(Path(hotwords)).splitlines()), f"{hotwords}, line", tokenizer, weight, device)
    phrases = tuple(hotwords)
    require(all(isinstance(phrase, str) for phrase in phrases), "hotwords must be a file's path or a list of phrases")
    return _compiled(phrases, "hotword", tokenizer, weight, device)


@lru_cache(maxsize=16)
def _compiled(
    lines: tuple[str, ...], place: str, tokenizer: Tokenizer, weight: float, device: torch.device
) -> Automaton:
    phrases: dict[Phrase, float] = {}
    for number, line in enumerate(lines, 1):
        own = _OWN_WEIGHT.search(line)
        text = tokenizer.policy.normalise(line[: own.start()] if own else line)
        tokens = tokenizer.encode(text)
        require(
            tokenizer.unk_id not in tokens,
            f"{place} {number}: the model's vocabulary cannot spell {line.strip()!r}; write it as it is spoken",
        )
        if is_cjk(text) and tokenizer.pieces[tokens[0]] == WORD_MARK:
            del tokens[0]  # Chinese has no mark in mid-sentence
        if tokens:
            phrases[tuple(tokens)] = float(own[1].replace(",", ".")) if own else weight
    return hotword_automaton(phrases, tokenizer.size, device)


def hotword_automaton(phrases: dict[Phrase, float], vocab_size: int, device: torch.device) -> Automaton:
    """Over a whole utterance, each occurrence of a phrase earns its weight for each of its tokens."""
    # A prefix is paid in advance, to keep it in the beam. Paying for a first token too would crowd other words out.
    advance: dict[Phrase, float] = {}
    for phrase, weight in phrases.items():
        for length in range(1, len(phrase)):
            advance[phrase[:length]] = max(advance.get(phrase[:length], 0.0), weight * (length - 1))
    states = {prefix: state for state, prefix in enumerate([(), *sorted(advance.keys() | phrases.keys(), key=len)])}

    arcs = {(ROOT, token): (0.0, ROOT) for token in range(vocab_size)}
    backoffs, held, earned = [(0.0, ROOT)], [0.0], [0.0]
    for prefix, state in list(states.items())[1:]:
        fallback = next(states[prefix[i:]] for i in range(1, len(prefix) + 1) if prefix[i:] in states)
        held.append(max(advance.get(prefix, 0.0), held[fallback]))
        earned.append(phrases.get(prefix, 0.0) * len(prefix) + earned[fallback])
        backoffs.append((held[fallback] - held[state], fallback))
        source = states[prefix[:-1]]
        arcs[source, prefix[-1]] = held[state] - held[source] + earned[state], state
    return Automaton.build(vocab_size, arcs, backoffs, ROOT, device)
