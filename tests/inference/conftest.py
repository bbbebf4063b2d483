import csv
import json

import pytest
from safetensors.torch import load_file

from asr_recipe import Recognizer
from asr_recipe.audio import read_audio
from asr_recipe.export.icefall import import_icefall


@pytest.fixture(scope="session")
def synthetic(reference):
    """Recognizers with the reference's random weights."""
    recognizers = {}
    for name in "noncausal", "causal":
        folder = reference / "zipformer" / name
        model = import_icefall(next(folder.glob("*.pt")), folder / "tokens.txt", folder / "config.json")
        recognizers[name] = Recognizer(model)
    return recognizers


@pytest.fixture(scope="session")
def utterances(reference):
    """Name to (samples, features)."""
    inputs = load_file(reference / "zipformer/inputs.safetensors")
    return {f"utt{i}": ((inputs[f"utt{i}.waveform"] / 32768).numpy(), inputs[f"utt{i}.features"]) for i in range(7)}


@pytest.fixture(scope="session")
def decoding(reference):
    return {
        name: json.loads((reference / "zipformer" / name / "decoding.json").read_text())
        for name in ("noncausal", "causal")
    }


@pytest.fixture(scope="session")
def trained(test_data):
    """Recognizers with the models that icefall trained."""
    folders = {name: test_data / "models" / name for name in ("xs", "xs_causal")}
    return {
        name: Recognizer(import_icefall(folder / "pretrained.pt", folder / "bpe.model", folder / "config.json"))
        for name, folder in folders.items()
    }


@pytest.fixture(scope="session")
def dev(test_data):
    """Id to (samples, text) of real speech."""
    corpus = test_data / "corpora/libri7h"
    with (corpus / "dev.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return {row["id"]: (read_audio(corpus / row["audio"], 16000), row["text"]) for row in rows}
