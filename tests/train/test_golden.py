"""A refactor must keep this loss curve. Store a new one only for a change that is meant to alter training."""

import pytest

from tests.train.small import VALUES, batch, small_model, train_step


def curve(causal, optimiser):
    step = train_step(small_model(causal), optimiser=optimiser)
    return [step(i, VALUES, [(i, batch())])["loss"].item() for i in range(12)][::3]


@pytest.mark.parametrize(
    ("causal", "optimiser", "losses"),
    [(False, "scaled_adam", [111.04, 97.27, 100.36, 95.29]), (True, "muon", [108.62, 108.92, 111.83, 94.87])],
)
def test_training_keeps_its_stored_loss_curve(causal, optimiser, losses):
    assert curve(causal, optimiser) == pytest.approx(losses, rel=1e-3)
