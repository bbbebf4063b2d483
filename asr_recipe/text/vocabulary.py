"""Train a vocabulary with sentencepiece, or check that an existing one fits the text."""

import io
import logging
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from asr_recipe.errors import UserError, require, require_choice, require_positive
from asr_recipe.text.byte_level import to_letters
from asr_recipe.text.policy import TextConfig, is_cjk
from asr_recipe.text.tokenizer import Tokenizer, mark_words

log = logging.getLogger(__name__)

_RESERVED = 3  # <blk>, <sos/eos> and <unk>
_BYTES = 256
_MAX_TRAINING_CHARACTERS = 10_000_000  # sentencepiece needs about 20 bytes for each
_MAX_UNKNOWN_SHARE = 0.01


@dataclass
class VocabConfig:
    kind: str = "bpe"  # bpe: word pieces; char_bpe: CJK characters, pieces for other words, and bytes; char: characters
    size: int | None = 500  # the most tokens, blank included; null, with kind=char, takes every character
    model: str | None = None  # an existing sentencepiece model or tokens.txt, used instead of training one
    extend: bool = False  # give that tokenizer a new token for each character of the training text that it cannot spell

    def __post_init__(self) -> None:
        require_choice("vocab.kind", self.kind, ("bpe", "char_bpe", "char"))
        require_positive("vocab", self, "size")
        require(self.size or self.model or self.kind == "char", f"vocab.kind={self.kind} needs a vocab.size")
        require(
            self.kind != "char_bpe" or self.model or (self.size or 0) > _RESERVED + _BYTES + 1,
            f"vocab.size={self.size} must be above {_RESERVED + _BYTES + 1}: char_bpe spends {_BYTES} tokens on bytes",
        )


def train_tokenizer(texts: Iterable[str], config: VocabConfig, policy: TextConfig, folder: Path) -> Tokenizer:
    """Train on raw `texts` and save the tokenizer in `folder`. The same texts always give the same file."""
    sentences = [sentence for text in texts if (sentence := policy.normalise(text))]
    require(sentences, "the training set has no text to make a vocabulary from")
    if config.kind != "bpe":
        sentences = [mark_words(sentence) for sentence in sentences]
    counts = _count_characters(sentences)
    counts[" "] += len(sentences) if config.kind == "bpe" else 1  # every vocabulary gets the word mark
    size = config.size or _RESERVED + len(counts)
    byte_fallback = config.kind == "char_bpe" or _RESERVED + len(counts) > size
    alphabet = _choose_alphabet(counts, size, byte_fallback, config.kind)

    # sentencepiece may merge only what it sees side by side: never bytes, and in char_bpe never CJK characters.
    breaks = {ord(c): "\n" for c in counts if c not in alphabet or (config.kind == "char_bpe" and is_cjk(c))}
    sample = [] if config.kind == "char" else _sample(sentences)
    runs = [run for sentence in sample for run in sentence.translate(breaks).split("\n") if run.strip()]
    model = _run_sentencepiece(runs, alphabet, size, byte_fallback, mark_start=config.kind == "bpe")

    tokenizer = Tokenizer(model.id_to_piece(list(range(len(model)))), policy, model)
    if tokenizer.size < size:
        log.info(f"The text fills only {tokenizer.size} of vocab.size={size} tokens, so the vocabulary is smaller")
    tokenizer.save(folder)
    return tokenizer


def extended(tokenizer: Tokenizer, texts: Iterable[str]) -> Tokenizer:
    """`tokenizer` with a token added for each character of the raw `texts` that it would turn into <unk>."""
    characters = _count_characters(map(tokenizer.policy.normalise, texts)).keys() - {" "}
    if tokenizer.is_byte_level:
        characters = set(to_letters("".join(characters)))
    # A letter that it has in the other case is a wrong text.case, which `check_coverage` explains.
    characters -= tokenizer.alphabet
    missing = sorted(c for c in characters if tokenizer.is_byte_level or not tokenizer.has(c.swapcase()))
    return tokenizer.with_pieces(missing) if missing and not tokenizer.has_byte_fallback else tokenizer


def check_coverage(tokenizer: Tokenizer, texts: Iterable[str], name: str) -> None:
    """Refuse an existing tokenizer, called `name` in messages, that cannot spell the raw `texts` under its policy."""
    counts = _count_characters(map(tokenizer.policy.normalise, texts))
    del counts[" "]
    unknown = Counter({c: count for c, count in counts.items() if not tokenizer.has(c)})
    if tokenizer.has_byte_fallback:  # bytes spell anything, but text in the wrong case would use nothing else
        unknown = Counter({c: count for c, count in unknown.items() if c.swapcase() in tokenizer.alphabet})
    if not unknown:
        return
    share = unknown.total() / counts.total()
    examples = " ".join(character for character, _ in unknown.most_common(10))
    problem = f"{name} has no piece for {share:.2%} of the characters in the training text, such as {examples}"
    if share <= _MAX_UNKNOWN_SHARE:
        log.warning(f"{problem}; they are learnt as {'bytes' if tokenizer.has_byte_fallback else '<unk>'}")
        return
    implied, fixes = tokenizer.implied_policy(), []
    if implied.case != tokenizer.policy.case and any(c.swapcase() in tokenizer.alphabet for c in unknown):
        fixes.append(f"text.case={implied.case}")
    if implied.punctuation == "remove" and tokenizer.policy.punctuation == "keep":
        fixes.append("text.punctuation=remove")
    advice = f"Set {' '.join(fixes)} to match it" if fixes else "Rewrite those characters in the transcripts"
    raise UserError(f"{problem}. {advice}, or set vocab.model=null to train a new vocabulary")


def _count_characters(sentences: Iterable[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(sentence)
    return counts


def _choose_alphabet(counts: Counter[str], size: int, byte_fallback: bool, kind: str) -> set[str]:
    """The characters that get a token of their own."""
    if not byte_fallback:
        return set(counts)
    room = size - _RESERVED - _BYTES
    require(
        room > 1,
        f"vocab.size={size} cannot hold the {len(counts)} different characters of the training text; "
        f"set vocab.size={min(_RESERVED + len(counts), _RESERVED + _BYTES + 100)} or more",
    )
    if kind != "char":  # leave room for word pieces, by the share of the text that they would spell
        cjk = sum(count for character, count in counts.items() if is_cjk(character))
        room -= int(room * min(0.5, 1 - cjk / counts.total()))
    ranked = sorted(counts, key=lambda character: (character != " ", -counts[character], character))
    if rare := ranked[room:]:
        share = sum(counts[character] for character in rare) / counts.total()
        log.info(
            f"The text has {len(counts)} different characters, more than vocab.size={size} holds: "
            f"the rarest {len(rare)} ({share:.2%} of the text) are spelled in bytes"
        )
    return set(ranked[:room])


def _sample(sentences: list[str]) -> list[str]:
    share = _MAX_TRAINING_CHARACTERS / sum(map(len, sentences))
    generator = random.Random(0)
    return [sentence for sentence in sentences if generator.random() < share]


def _run_sentencepiece(
    runs: list[str], alphabet: set[str], size: int, byte_fallback: bool, mark_start: bool
) -> SentencePieceProcessor:
    """A model with every character of `alphabet`, and longer pieces from `runs` as far as `size` allows."""
    file = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(runs + sorted(alphabet)),
        model_writer=file,
        model_type="unigram" if runs else "char",  # icefall's "BPE" is a unigram model too
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="".join(sorted(alphabet - {" "})),
        byte_fallback=byte_fallback,
        add_dummy_prefix=mark_start,
        normalization_rule_name="identity",  # the text policy has done it
        remove_extra_whitespaces=False,
        max_sentence_length=1 << 24,
        # As control symbols, blank and <sos/eos> are never found in text.
        pad_id=0,
        pad_piece="<blk>",
        bos_id=1,
        bos_piece="<sos/eos>",
        unk_id=2,
        eos_id=-1,
        num_threads=1,  # the order of sums, and so the pieces, would depend on the count
        minloglevel=2,
    )
    return SentencePieceProcessor(model_proto=file.getvalue())
