"""N-gram language models over a model's pieces: training, and ARPA files as automata."""

import math
import re
from collections.abc import Iterable
from contextlib import redirect_stderr
from functools import lru_cache
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from asr_recipe.errors import UserError, require
from asr_recipe.files import read_text, written_whole
from asr_recipe.model.heads import BLANK
from asr_recipe.search.automaton import END, ROOT, Automaton
from asr_recipe.text.tokenizer import Tokenizer

START = -1  # stands for <s>, which begins contexts and is never predicted
UNSPOKEN = -2  # stands for the blank and for SRILM's -pau-, which a model over a whole vocabulary lists
NEVER = -99 * math.log(10)  # ARPA's way to write the logarithm of 0
NGrams = dict[tuple[int, ...], tuple[float, float]]  # tokens to natural log-probability and back-off weight


def train_ngram(texts: Iterable[str], tokenizer: Tokenizer, order: int, out: Path) -> None:
    """Write a Kneser-Ney model of the sentences `texts` to the ARPA file `out`."""
    from kaldingram.cli import main as kaldingram  # decoding does not need it

    require(2 <= order <= 5, f"order={order} must be from 2 to 5")
    with TemporaryDirectory() as scratch, written_whole(out) as arpa:
        spelled = Path(scratch, "pieces.txt")
        with spelled.open("w", encoding="utf-8") as file:
            for tokens in filter(None, map(tokenizer.encode, texts)):
                file.write(" ".join(tokenizer.pieces[token] for token in tokens) + "\n")
        require(spelled.stat().st_size, "there is no text to train a language model on")
        with redirect_stderr(StringIO()):  # dozens of progress bars
            kaldingram(["train", f"--ngram-order={order}", f"--text={spelled}", f"--lm={arpa}"])
        require(
            all(log_prob > NEVER for tokens, (log_prob, _) in read_arpa(arpa, tokenizer).items() if len(tokens) > 1),
            f"too little text for order {order}, so smoothing leaves its n-grams no probability; "
            "give more text or a lower order",
        )


def load_ngram(path: Path, tokenizer: Tokenizer, weight: float, token_bonus: float, device: torch.device) -> Automaton:
    """Each token weighs `weight` times its log-probability, plus the bonus. The last files read are remembered."""
    require(path.is_file(), f"{path}: no such language model file; `asr-recipe train-lm` makes one")
    require(path.suffix != ".gz", f"{path}: the language model is compressed; unpack it with gunzip")
    return _compiled(
        path, (path.resolve(), path.stat().st_mtime_ns, path.stat().st_size), tokenizer, weight, token_bonus, device
    )


@lru_cache(maxsize=2)
def _compiled(
    path: Path, _version: object, tokenizer: Tokenizer, weight: float, token_bonus: float, device: torch.device
) -> Automaton:
    ngrams = read_arpa(path, tokenizer)
    unigrams = [log_prob for tokens, (log_prob, _) in ngrams.items() if len(tokens) == 1 and log_prob > NEVER]
    require(unigrams, f"{path}: the language model has no 1-grams")
    rarest = min(unigrams)
    for token in range(tokenizer.size):
        ngrams.setdefault((token,), (rarest, 0.0))  # the rarest piece stands in for those never seen
    # A context without longer n-grams still needs a state if it has a back-off weight.
    contexts = [(), *(tokens[:-1] for tokens in ngrams), *(tokens for tokens in ngrams if ngrams[tokens][1])]
    states = {context: state for state, context in enumerate(dict.fromkeys(contexts))}

    def state_after(tokens: tuple[int, ...]) -> int:
        while tokens not in states:
            tokens = tokens[1:]
        return states[tokens]

    arcs = {
        (states[tokens[:-1]], tokens[-1]): (weight * log_prob + token_bonus * (tokens[-1] != END), state_after(tokens))
        for tokens, (log_prob, _) in ngrams.items()
        if tokens[-1] not in (START, UNSPOKEN)
    }
    backoffs = [(weight * ngrams.get(context, (0.0, 0.0))[1], state_after(context[1:])) for context in states]
    return Automaton.build(tokenizer.size, arcs, backoffs, states.get((START,), ROOT), device)


def read_arpa(path: Path, tokenizer: Tokenizer) -> NGrams:
    ids = {piece: i for i, piece in enumerate(tokenizer.pieces)}
    ids |= {"<s>": START, "</s>": END, "<unk>": tokenizer.unk_id, "<UNK>": tokenizer.unk_id}
    ids |= {tokenizer.pieces[BLANK]: UNSPOKEN, "-pau-": UNSPOKEN}
    ngrams: NGrams = {}
    order = 0
    for number, line in enumerate(read_text(path).split("\n"), 1):
        fields = line.split()
        if fields == ["\\end\\"] and ngrams:
            return ngrams
        if len(fields) == 1 and (header := re.fullmatch(r"\\(\d+)-grams:", fields[0])):
            order = int(header[1])
        elif fields and order:
            try:
                log_prob, backoff = float(fields[0]), float(fields[order + 1]) if len(fields) > order + 1 else 0.0
                if len(fields) not in (order + 1, order + 2) or math.isnan(log_prob + backoff):
                    raise ValueError
                tokens = tuple([ids[piece] for piece in fields[1 : order + 1]])
            except ValueError:
                raise UserError(f"{path}, line {number}: not a {order}-gram of an ARPA file: {line[:60]!r}") from None
            except KeyError as piece:
                raise UserError(
                    f"{path}, line {number}: {piece} is not one of the model's pieces. The language model must be "
                    "over those pieces, not over words; `asr-recipe train-lm` makes one"
                ) from None
            ngrams[tokens] = max(log_prob * math.log(10), NEVER), max(backoff * math.log(10), NEVER)
    raise UserError(f"{path}: not an ARPA language model, or cut short: it has no n-grams that close with \\end\\")
