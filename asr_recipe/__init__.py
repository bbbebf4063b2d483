"""Train, decode and ship Zipformer speech recognisers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asr_recipe.recognizer import Recognizer

__all__ = ["Recognizer"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name == "Recognizer":  # on first use, since it imports torch
        from asr_recipe.recognizer import Recognizer

        return Recognizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
