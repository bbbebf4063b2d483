"""The user's own corpus: each path is recognised by its form."""

from pathlib import Path

from asr_recipe.data.corpora.commands import Commands
from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.corpora.listing import Listing
from asr_recipe.errors import UserError


def find(corpus: CorpusConfig, commands: Commands) -> Listing:
    raise UserError("custom corpora are not readable yet")
