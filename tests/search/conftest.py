from collections import namedtuple

import pytest
import torch

from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.search.hypothesis import EMISSION, EMPTY, emissions

Emission = namedtuple("Emission", EMISSION.names)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def heads():
    """Makes a model with opinionated random heads over 8-wide frames; its encoder is not used."""

    def make(vocab_size, context_size=2, seed=0):
        torch.manual_seed(seed)
        encoder = ZipformerConfig([1], [1], [8], [8], [8], [1], [4], [2], [2], [3], 4, [2, 2, 2])
        sizes = {"vocab_size": vocab_size, "context_size": context_size, "predictor_dim": 8, "joiner_dim": 8}
        model = AsrModel(ModelConfig(encoder, ctc=True, **sizes))
        for head in model.predictor, model.joiner, model.ctc_head:
            for parameter in head.parameters():
                torch.nn.init.normal_(parameter, std=0.6)
        return model

    return make


@pytest.fixture(scope="session")
def run():
    """Runs a search over frames [B, T, dim] in pieces, to each row's {tokens: (score, emissions)}, best first."""

    def run_search(search, frames, lengths=None, piece=1000, restarts=None):
        restarts = torch.zeros_like(frames[..., 0], dtype=torch.bool) if restarts is None else restarts
        rows, lengths = len(frames), lengths or [frames.shape[1]] * len(frames)
        state, hypotheses = search.start(rows), [[EMPTY] * search.width] * rows
        for t in range(0, frames.shape[1], piece):
            counts = [min(max(length - t, 0), piece) for length in lengths]
            part, marks = frames[:, t : t + piece], restarts[:, t : t + piece]
            state, hypotheses = search.advance(state, hypotheses, part, counts, [t] * rows, marks)
        found = []
        for row, scores in zip(hypotheses, search.scores(state, final=True).tolist()):
            lists = ([Emission(*fields) for fields in emissions(each).tolist()] for each in row)
            alive = [(score, emissions) for score, emissions in zip(scores, lists) if score > -torch.inf]
            found.append({tuple(e.token for e in entry[1]): entry for entry in sorted(alive, reverse=True)})
            assert len(found[-1]) == len(alive), "a sequence holds two slots"
        return found

    return run_search
