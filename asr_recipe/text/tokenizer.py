"""Text to token ids and back, from a sentencepiece model or an icefall `tokens.txt`."""

import codecs
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from asr_recipe.errors import UserError, require
from asr_recipe.files import read_text, write_text, written_whole
from asr_recipe.text import byte_level
from asr_recipe.text.policy import WORD, TextConfig, is_cjk, join_words, split_words

WORD_MARK = "▁"
_BLANKS = ("<blk>", "<blank>", "<eps>")
_SILENT = (*_BLANKS, "<sos/eos>", "<unk>", "<s>", "</s>")  # pieces that spell nothing
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    """A vocabulary with its text policy. Blank is id 0, and no text encodes to it."""

    def __init__(self, pieces: list[str], policy: TextConfig | None, model: SentencePieceProcessor | None) -> None:
        self.pieces = pieces
        self.size = len(pieces)
        self.unk_id = [piece.lower() for piece in pieces].index("<unk>")
        self._model = model
        self._spellings = [_spelling(piece) for piece in pieces]
        self._byte_ids = {self._spellings[i][0]: i for i, piece in enumerate(pieces) if _BYTE_PIECE.fullmatch(piece)}
        self._text_ids = {
            piece: i for i, piece in enumerate(pieces) if self._spellings[i] and not _BYTE_PIECE.fullmatch(piece)
        }
        self._longest_piece = max(map(len, self._text_ids), default=1)
        self._model_marks_start = model is not None and model.normalize("A").startswith(WORD_MARK)
        self.alphabet = frozenset("".join(self._text_ids))  # the characters that have pieces
        self.is_byte_level = byte_level.is_byte_level(self.alphabet)
        if self.is_byte_level:
            for piece, i in self._text_ids.items():
                self._spellings[i] = byte_level.from_letters(piece.replace(WORD_MARK, " "))
        self.has_byte_fallback = len(self._byte_ids) == 256
        self.policy = policy or self.implied_policy()
        self.key = hashlib.sha256(self._file_content()).hexdigest()[:12]

    @classmethod
    def load(cls, path: Path, policy: TextConfig | None = None) -> "Tokenizer":
        """Load a `.txt` symbol table or a sentencepiece model. With no policy, take the one that the pieces imply."""
        require(path.is_file(), f"{path}: no such tokenizer file; give a sentencepiece model or a tokens.txt")
        model = None if path.suffix.lower() == ".txt" else _read_model(path)
        pieces = _read_symbol_table(path) if model is None else model.id_to_piece(list(range(len(model))))
        require(
            pieces[0].lower() in _BLANKS,
            f"{path}: id 0 is {pieces[0]!r}, but it must be the blank piece <blk>. Leave vocab.model unset to train "
            "a vocabulary, or train yours with user_defined_symbols=<blk>,<sos/eos> unk_id=2 bos_id=-1 eos_id=-1",
        )
        require(any(piece.lower() == "<unk>" for piece in pieces), f"{path}: the vocabulary has no <unk> piece")
        return cls(pieces, policy, model)

    def implied_policy(self) -> TextConfig:
        """The text policy that the vocabulary was evidently made with."""
        letters = "".join(self._spellings[i].decode(errors="ignore") for i in self._text_ids.values())
        upper, lower = sum(map(str.isupper, letters)), sum(map(str.islower, letters))
        case = "upper" if lower <= upper / 50 else "lower" if upper <= lower / 50 else "keep"
        return TextConfig(case, "keep" if self.alphabet & set("?!。？！，") else "remove")

    def has(self, character: str) -> bool:
        """Whether its pieces spell this character, without byte fallback."""
        return self.alphabet.issuperset(byte_level.to_letters(character) if self.is_byte_level else character)

    def with_pieces(self, pieces: list[str]) -> "Tokenizer":
        """The same vocabulary with more tokens at its end."""
        if self._model is None:
            return Tokenizer(self.pieces + pieces, self.policy, None)
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        proto = ModelProto.FromString(self._file_content())
        rarest = min(piece.score for piece in proto.pieces)
        proto.pieces.extend(ModelProto.SentencePiece(piece=piece, score=rarest) for piece in pieces)
        return Tokenizer(
            self.pieces + pieces, self.policy, SentencePieceProcessor(model_proto=proto.SerializeToString())
        )

    def encode(self, text: str) -> list[int]:
        """Normalise `text` and spell it."""
        text = self.policy.normalise(text)
        if self.is_byte_level:  # there every CJK character starts a word
            text = byte_level.to_letters(" ".join(split_words(text)))
        if self._model is None:
            return self._longest_match(mark_words(text).replace(" ", WORD_MARK))
        ids = self._model.encode(text if self._model_marks_start else mark_words(text))
        return [i for i in ids if i != 0]  # a foreign model's blank is an ordinary symbol to sentencepiece

    def encode_many(self, texts: Iterable[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without blanks, `<unk>` or bytes that make no character."""
        return self.continued("", ids).rstrip(" ")

    def continued(self, text: str, ids: Sequence[int]) -> str:
        """An earlier result of this and then `ids`, without going through it again. A last word mark stays a space."""
        kept = max(len(text) - 1 - text.endswith(" "), 0)
        tail = text[kept:] + b"".join(self._spellings[i] for i in ids).decode(errors="ignore")
        return text[:kept] + join_words(tail.split()) + " " * tail[-1:].isspace()

    def word_spans(self, ids: Sequence[int]) -> list[tuple[str, int, int]]:
        """Each word of `decode(ids)`, with the slice of `ids` that spells it. A lone word mark belongs to no word."""
        characters: list[str] = []
        firsts: list[int] = []
        lasts: list[int] = []
        byte_owners: list[int] = []
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        for index, token in enumerate(ids):
            byte_owners += [index] * len(self._spellings[token])
            for character in decoder.decode(self._spellings[token]):
                characters.append(character)
                firsts.append(byte_owners[-len(character.encode())])
                lasts.append(index)
        return [(m[0], firsts[m.start()], lasts[m.end() - 1] + 1) for m in WORD.finditer("".join(characters))]

    def partial_length(self, ids: Sequence[int]) -> int:
        """How many of `ids` to show while more may follow: all but the bytes of an unfinished character."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(self._spellings[i] or b" " for i in ids[-3:]))
        length, unfinished = len(ids), len(decoder.getstate()[0])
        while unfinished > 0:  # a piece of byte-level BPE may hold several bytes
            length -= 1
            unfinished -= len(self._spellings[ids[length]])
        return length

    def save(self, folder: Path) -> Path:
        """Write the file that `load` reads, `bpe.model` or `tokens.txt`, and return its path."""
        path = folder / ("tokens.txt" if self._model is None else "bpe.model")
        with written_whole(path) as scratch:
            scratch.write_bytes(self._file_content())
        return path

    def write_tokens(self, path: Path) -> None:
        """Write `tokens.txt` as icefall and sherpa-onnx read it."""
        write_text(path, self._symbol_table())

    def write_vocab(self, path: Path) -> None:
        """Write the `bpe.vocab` that sherpa-onnx spells hotwords with. Without scores, the fewest pieces win."""
        scores = [-1.0 if self._model is None else self._model.get_score(i) for i in range(self.size)]
        write_text(path, "".join(f"{piece}\t{score:.6g}\n" for piece, score in zip(self.pieces, scores)))

    def _symbol_table(self) -> str:
        return "".join(f"{piece} {i}\n" for i, piece in enumerate(self.pieces))

    def _file_content(self) -> bytes:
        return self._symbol_table().encode() if self._model is None else self._model.serialized_model_proto()

    def _longest_match(self, text: str) -> list[int]:
        ids: list[int] = []
        start = 0
        while start < len(text):
            candidates = (text[start : start + length] for length in range(self._longest_piece, 0, -1))
            piece = next((candidate for candidate in candidates if candidate in self._text_ids), text[start])
            if piece in self._text_ids:
                ids.append(self._text_ids[piece])
            elif piece != WORD_MARK:  # icefall's character vocabularies have no space
                ids += [self._byte_ids[byte] for byte in piece.encode()] if self.has_byte_fallback else [self.unk_id]
            start += len(piece)
        return ids


def mark_words(text: str) -> str:
    """Put a space before every word except CJK characters, so that each is spelled alike wherever it stands."""
    return "".join(word if is_cjk(word) else f" {word}" for word in split_words(text))


def _spelling(piece: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return b"" if piece.lower() in _SILENT else piece.replace(WORD_MARK, " ").encode()


def _read_model(path: Path) -> SentencePieceProcessor:
    model = SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(path.read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as a sentencepiece model; give a bpe.model or a tokens.txt") from error
    return model


def _read_symbol_table(path: Path) -> list[str]:
    symbols: dict[int, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        entry = re.fullmatch(r"[ \t]*(?:([^ \t]+)[ \t]+)?([0-9]+)\s*", line)
        if entry is None:
            raise UserError(f"{path}, line {number}: expected 'SYMBOL ID', found {line[:60]!r}")
        require(int(entry[2]) not in symbols, f"{path}, line {number}: id {entry[2]} is used twice")
        symbols[int(entry[2])] = entry[1] or WORD_MARK  # a lone number stands for the space
    gap = next(i for i in range(len(symbols) + 1) if i not in symbols)
    require(0 < gap == len(symbols), f"{path}: no symbol has id {gap}; ids must count up from 0")
    pieces = [symbols[i] for i in range(gap)]
    while len(pieces) > 1 and re.fullmatch(r"#\d+", pieces[-1]):  # the lexicon's marks, which no model outputs
        pieces.pop()
    return pieces
