from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from asr_recipe.config import load_config
from asr_recipe.data.feeding.augment import AugmentConfig, Augmenter
from asr_recipe.errors import UserError
from asr_recipe.loss.training import LossConfig, consistency_loss, ctc_loss
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.model.regulariser import INFERENCE, Regulariser
from asr_recipe.train.objective import Inputs, objective

LOSS, ONE = LossConfig(ctc_weight=0.3, attention_weight=0.7, consistency_weight=0.2), torch.tensor(1.0)


@pytest.fixture(scope="module")
def model():
    """With every head."""
    torch.manual_seed(0)
    encoder = ZipformerConfig([1], [1], [16], [8], [24], [2], [4], [2], [4], [5], 8, [2, 4, 6])
    sizes = {f"attention_{name}": 4 for name in ("dim", "heads", "head_dim", "feedforward_dim")}
    sizes |= {"attention_layers": 1, "vocab_size": 11, "predictor_dim": 8, "joiner_dim": 12}
    return AsrModel(ModelConfig(encoder, ctc=True, durations=[0, 1, 2, 4], attention_decoder=True, **sizes))


def batch(views, padding=0):
    """The last row is filler, without frames."""
    torch.manual_seed(1)
    features, tokens = torch.randn(3, 61, 80).repeat(views, 1, 1), torch.randint(1, 11, (3, 5))
    features, tokens = (
        torch.nn.functional.pad(features, (0, 0, 0, padding)),
        torch.nn.functional.pad(tokens, (0, padding)),
    )
    return Inputs(features, torch.tensor([61, 40, 0] * views), tokens, torch.tensor([5, 3, 0]))


def evaluated(model, inputs, function=objective, regulariser=INFERENCE):
    torch.manual_seed(2)
    loss, sums = function(model, LOSS, inputs, None, regulariser, ONE, ONE)
    return sums, torch.autograd.grad(loss, list(model.parameters()))


def test_cr_ctc_matches_icefall(reference):
    values = load_file(reference / "training/heads.safetensors")
    logits, lengths = values["cr_ctc.logits"].requires_grad_(), values["cr_ctc.lens"]
    ctc, _ = ctc_loss(logits.log_softmax(2), values["cr_ctc.targets"], lengths, values["cr_ctc.target_lens"])
    consistency = consistency_loss(logits.log_softmax(2), lengths).sum() / 2
    found = ctc.sum() / 2, consistency, *torch.autograd.grad(consistency, logits)
    expected = tuple(values[f"cr_ctc.{name}"] for name in ("ctc_loss", "cr_loss", "grad_cr_logits"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_two_equal_views_cost_what_one_does_whatever_the_padding(model):
    (sums, grads), expected = evaluated(model, batch(2, padding=9)), evaluated(model, batch(1))
    assert sums.pop("consistency") == pytest.approx(0, abs=1e-5)
    torch.testing.assert_close((sums, grads), expected, atol=1e-3, rtol=1e-3)


def test_all_heads_compile_whole_and_add_up(model):
    regulariser = Regulariser(3000 * ONE)
    compiled = torch.compile(objective, fullgraph=True, backend="eager", dynamic=False)
    sums, grads = evaluated(model, batch(2), compiled, regulariser)
    torch.testing.assert_close((sums, grads), evaluated(model, batch(2), objective, regulariser))
    weights = {"simple": 0.5, "pruned": 1, "ctc": 0.3, "attention": 0.7, "consistency": 0.2}
    torch.testing.assert_close(sums["loss"], sum(weight * sums[name] for name, weight in weights.items()))
    assert all(sums[name] > 0 for name in weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_heads_run_in_half_precision(model, dtype):
    with torch.autocast("cpu", dtype):
        sums, grads = evaluated(model, batch(2))
    torch.testing.assert_close(sums["loss"], evaluated(model, batch(2))[0]["loss"], atol=0, rtol=0.02)
    assert all(grad.isfinite().all() for grad in grads)


def test_views_share_one_warp_and_are_masked_apart_and_more():
    torch.manual_seed(0)
    source = SimpleNamespace(inputs=torch.randn(100, 400, 80), lengths=torch.full((100,), 400), noise=None)
    config = AugmentConfig(frequency_masks=0)
    one, two = (Augmenter(config, 16000, "cpu", views)(source, 0)[0] for views in (1, 2))
    masked_once, masked = (features.amax(2) == features.amin(2) for features in (one, two))
    assert 2 < masked.float().mean() / masked_once.float().mean() < 3
    assert not torch.equal(masked[:100], masked[100:])
    kept = ~(masked[:100] | masked[100:])
    assert torch.equal(two[:100][kept], two[100:][kept])
    assert not torch.equal(two[:100][kept], source.inputs[kept])
    assert len(Augmenter(config, 16000, "cpu", 2)(source, None)[0]) == 100


def test_published_recipes_have_their_heads_and_folders():
    names = "", "_cr_ctc", "_cr_ctc_transducer", "_cr_ctc_attention"
    configs = [load_config({"recipe": f"librispeech{name}"}) for name in names]
    heads = [(each.model.transducer, each.model.attention_decoder, each.loss.views) for each in configs]
    assert heads == [(True, False, 1), (False, False, 2), (True, False, 2), (False, True, 2)]
    assert len({each.exp for each in configs}) == 4 and len({each.work for each in configs}) == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("model.durations=[1,2]", "must start with 0,1"),
        ("model.durations=[0,1,2] loss.fastemit=0.01", "lattice of its own"),
        ("model.durations=[0,1,2] loss.ctc_weight=0 loss.attention_weight=1", "n-best list"),
        ("model.attention_decoder=true", "follows loss.attention_weight"),
        ("loss.consistency_weight=0.2 loss.ctc_weight=0", "needs loss.ctc_weight"),
    ],
)
def test_impossible_families_are_refused(settings, reason):
    with pytest.raises(UserError, match=reason):
        load_config(dict(setting.split("=") for setting in settings.split()))
