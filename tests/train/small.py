"""A very small model and batch, for the tests of the step."""

import torch

from asr_recipe.loss.training import LossConfig
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.model.regulariser import Regulariser
from asr_recipe.train.config import TrainConfig
from asr_recipe.train.objective import Inputs
from asr_recipe.train.schedule import ScheduleValues
from asr_recipe.train.step import TrainStep
from asr_recipe.train.world import World

LOSS = LossConfig(ctc_weight=0.5, fastemit=0.01, delay_penalty=0.001)
VALUES = ScheduleValues(lr=0.03, regulariser_count=3000, warmth=0.5, latency_scale=0.5)
ONE = torch.tensor(1.0)


def small_model(causal=False, factors=(1, 2)):
    torch.manual_seed(0)
    encoder = ZipformerConfig(list(factors), [1], [16], [8], [24], [2], [4], [2], [4], [5], 8, [2, 4, 6])
    return AsrModel(ModelConfig(encoder, causal, ctc=True, vocab_size=11, predictor_dim=8, joiner_dim=12))


def batch(frames=(61, 40, 17), tokens=(5, 3, 1), padding=0):
    generator = torch.Generator().manual_seed(1)
    features = torch.randn(len(frames), max(frames), 80, generator=generator)
    labels = torch.randint(1, 11, (len(frames), max(*tokens, 1)), generator=generator)
    features = torch.nn.functional.pad(features, (0, 0, 0, padding), value=9)
    return Inputs(
        features, torch.tensor(frames), torch.nn.functional.pad(labels, (0, padding), value=4), torch.tensor(tokens)
    )


def train_step(model, device="cpu", compiled=False, loss=LOSS, **settings):
    return TrainStep(model, loss, TrainConfig(**settings), World(torch.device(device)), compiled)


def gradients(function, model, inputs, chunking, regulariser):
    torch.manual_seed(3)
    loss, _ = function(model, LOSS, inputs, chunking, regulariser, ONE, ONE)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


class NoDropping(Regulariser):
    def survivors(self, rate, *shape):
        return torch.ones(shape, dtype=torch.bool, device=self.count.device)
