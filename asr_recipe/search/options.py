"""The settings of a search, and the search that they ask for."""

from dataclasses import dataclass

from asr_recipe.errors import require, require_choice
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.search.base import Search
from asr_recipe.search.greedy import CtcGreedy, TransducerGreedy
from asr_recipe.search.scorers import CtcScorer, TransducerScorer

METHODS = ("greedy", "beam", "ctc_greedy", "ctc_beam")


@dataclass
class SearchOptions:
    max_symbols_per_frame: int = 1  # transducer greedy search only
    blank_penalty: float = 0.0  # taken off the blank's logit: fewer deletions, more insertions


def make_search(model: AsrModel, method: str | None, options: SearchOptions) -> Search:
    method = method or "greedy"
    require_choice("method", method, METHODS)
    require(model.config.ctc or "ctc" not in method, f"method={method} needs a CTC head, and this model has none")
    if "ctc" in method or not model.config.transducer:
        return CtcGreedy(CtcScorer(model, options.blank_penalty))
    return TransducerGreedy(TransducerScorer(model, options.blank_penalty), options.max_symbols_per_frame)
