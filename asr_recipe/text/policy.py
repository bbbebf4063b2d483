"""The one text policy behind training, scoring, hotwords and alignment, and what counts as a word."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from asr_recipe.errors import require_choice

# Han characters and kana, which are written without spaces. Korean has spaces, so Hangul is not here.
_CJK = (
    "\u3005-\u3007\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
_CJK_CHARACTER = re.compile(f"[{_CJK}]")
WORD = re.compile(f"[{_CJK}]|[^\\s{_CJK}]+")

# A space before a stray combining mark stays, or the mark would turn the kana before it into another.
_SPACE_BESIDE_CJK = re.compile(f" (?:(?=[{_CJK}])|(?<=[{_CJK}] )(?![\u0300-\u036f\u3099\u309a]))")
# Controls, soft hyphens, direction marks and variation selectors. The joiners that Persian and Hindi spell with stay.
_INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff\ufffd"
    "\ud800-\udfff\U000e0100-\U000e01ef]"
)
_APOSTROPHE = re.compile("[\u2018\u2019\u00b4\u1fef\u1ffd\uff40`]")
_NOT_TEXT = re.compile("<(?:blk|unk|sos/eos)>|[\u2581\u200b]", re.IGNORECASE)  # the tokenizer's own marks
_MARK = re.compile(
    r"""(?P<meaningful>
          (?<=[^\W_]) ['&] (?=[^\W_])     # don't, AT&T
        | (?<=\d) [.,:/-] (?=\d)          # 3.5, 1,000, 10:30, 1/2, 3-5
        | (?<=\d) %
        | (?<![\w-]) - (?=\.?\d)          # -5
        | (?<![\w.]) \. (?=\d)            # .5
    ) | [^\w\s] | _""",
    re.VERBOSE,
)


@dataclass
class TextConfig:
    case: str = "upper"  # upper, lower or keep
    punctuation: str = "remove"  # remove or keep

    def __post_init__(self) -> None:
        require_choice("text.case", self.case, ("upper", "lower", "keep"))
        require_choice("text.punctuation", self.punctuation, ("remove", "keep"))

    def normalise(self, text: str) -> str:
        """The text as models learn it and scores compare it. Normalising twice changes nothing more."""
        text = unicodedata.normalize("NFKC", _APOSTROPHE.sub("'", _INVISIBLE.sub("", text)))
        if self.case != "keep":
            # A change of case can take an accent off its letter.
            text = unicodedata.normalize("NFKC", text.upper() if self.case == "upper" else text.lower())
        text = _NOT_TEXT.sub(" ", text)
        if self.punctuation == "remove":
            text = _MARK.sub(_space_if_punctuation, " ".join(split_words(text)))
        return join_words(text.split())

    def describe(self) -> str:
        case = "case kept" if self.case == "keep" else f"{self.case} case"
        punctuation = "kept" if self.punctuation == "keep" else "removed except inside words and numbers"
        return f"Unicode NFKC, {case}, punctuation {punctuation}, each CJK character a word"


def split_words(text: str) -> list[str]:
    """Split at spaces and around each CJK character."""
    return WORD.findall(text)


def join_words(words: Iterable[str]) -> str:
    """Join with single spaces, but none beside a CJK character."""
    return _SPACE_BESIDE_CJK.sub("", " ".join(words))


def is_cjk(word: str) -> bool:
    return _CJK_CHARACTER.match(word) is not None


def _space_if_punctuation(match: re.Match[str]) -> str:
    # Symbols such as $ and + are spoken, and combining marks are letters to their readers.
    is_punctuation = unicodedata.category(match[0]).startswith("P") or match[0] in "~|^♪♫"
    return " " if is_punctuation and not match["meaningful"] else match[0]
