import logging
import os
from pathlib import Path

import pytest
import torch

from tests.graph_recorder import TapeRecorder

torch.set_num_threads(1)  # the tests run in parallel processes
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def reference():
    """Outputs of the real icefall and k2 on synthetic inputs; see the README in that folder."""
    return Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def test_data():
    """The folder with real speech (corpora/) and checkpoints trained by icefall (models/)."""
    if not (folder := os.environ.get("ASR_RECIPE_TEST_DATA")):
        pytest.skip("ASR_RECIPE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def logging_as_it_was():
    """The command sets logging up for its process, which here is shared with later tests."""
    yield
    logger = logging.getLogger("asr_recipe")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


def pytest_configure(config):
    """The other tests start several processes and compare weights bit for bit, which a GPU would fail."""
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `-m gpu`")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """A device on which `Graphed` works: a CPU with the stand-in recorder, and a GPU."""
    if request.param == "cpu":
        monkeypatch.setattr("asr_recipe.graphs.Recorder", TapeRecorder)
    return torch.device(request.param)
