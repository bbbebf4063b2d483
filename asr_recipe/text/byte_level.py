"""icefall's byte-level BPE ("bbpe"), whose pieces are UTF-8 bytes written as letters."""

import itertools
import unicodedata

# Printable ASCII stands for itself. The other bytes take the letters from U+0100 on that normalisation leaves alone.
_SPARE = (letter for letter in map(chr, itertools.count(0x100)) if unicodedata.is_normalized("NFKC", letter))
LETTERS = [chr(byte) if 32 <= byte < 127 else next(_SPARE) for byte in range(256)]
_BYTES = {letter: byte for byte, letter in enumerate(LETTERS)}


def to_letters(text: str) -> str:
    return "".join(LETTERS[byte] for byte in text.encode())


def from_letters(letters: str) -> bytes:
    return bytes(_BYTES[letter] for letter in letters if letter in _BYTES)


def is_byte_level(alphabet: frozenset[str]) -> bool:
    """Nothing in the files says so, but such a vocabulary uses more of these letters than any language does."""
    extended = {character for character in alphabet if not character.isascii()} - {"▁", "⁇"}
    return len(extended) >= 48 and extended <= _BYTES.keys()
