import csv
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from asr_recipe import Recognizer
from asr_recipe.audio import read_audio
from asr_recipe.evaluate.scoring import score
from asr_recipe.export.icefall import import_icefall
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.config import ModelConfig, ZipformerConfig
from asr_recipe.model.folder import ModelFolder
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer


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
    """Recognizers with the models that icefall trained. Each encodes a batch once, however many searches read it."""
    recognizers = {}
    for name in "xs", "xs_causal":
        folder = test_data / "models" / name
        model = import_icefall(folder / "pretrained.pt", folder / "bpe.model", folder / "config.json")
        model.model.encode = remembering(model.model.encode)
        recognizers[name] = Recognizer(model)
    return recognizers


def remembering(encode):
    outputs = {}

    def encode_once(features, lengths, chunking=None, state=None):
        if state is not None:
            return encode(features, lengths, chunking, state)
        key = features.numpy().tobytes(), *lengths.tolist(), chunking
        if key not in outputs:
            outputs[key] = encode(features, lengths, chunking)
        return outputs[key]

    return encode_once


@pytest.fixture(scope="session")
def dev(test_data):
    """Id to (samples, text) of real speech."""
    corpus = test_data / "corpora/libri7h"
    with (corpus / "dev.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return {row["id"]: (read_audio(corpus / row["audio"], 16000), row["text"]) for row in rows}


@pytest.fixture(scope="session")
def wer():
    def of(references, results):
        return score(dict(enumerate(references)), {i: r.text for i, r in enumerate(results)}, TextConfig()).wer

    return of


@pytest.fixture(scope="session")
def streamed():
    """Feeds a stream in packets of the given sizes, over and over, and returns its results, the final one last."""

    def feed(stream, samples, sizes=(1600,)):
        results, sizes, start = [], itertools.cycle(sizes), 0
        while start < len(samples):
            results.append(stream.accept(samples[start : (start := start + next(sizes))]))
        return [*results, stream.finish()]

    return feed


@pytest.fixture(scope="session")
def tones():
    """A recognizer that is always right, so that tests can tell a fault of ours from a model's mistake.

    Its encoder hears which filterbank bin is loudest, and each token is a tone in a bin of its own. As a real causal
    model does, it hears a sound only some frames later. Returns it with a function from text to audio.
    """
    pieces = ["<blk>", "<sos/eos>", "<unk>", "▁A", "▁B", "▁C", "好", "<0xE4>", "<0xBD>", "<0xA0>"]
    unheard = [piece for byte in range(256) if (piece := f"<0x{byte:02X}>") not in pieces]  # for byte fallback
    encoder = ZipformerConfig([1], [1], [16], [16], [8], [1], [4], [2], [2], [3], 4, [2, 2, 2])
    model = AsrModel(ModelConfig(encoder, causal=True, transducer=False, ctc=True, vocab_size=len(pieces + unheard)))
    silence = torch.tensor([2.0] + [-9.0] * (len(pieces) - 1))
    bins = 18 + 4 * torch.arange(len(pieces))

    def encode(features, lengths, chunking=None, state=None):
        count = model.encoder.output_frames(features.shape[1]) - 2 * (state is not None)
        heard = features[:, : 4 * count : 4, bins].clamp(min=-2)
        heard[..., :3] = torch.tensor([2.0, -9, -9])
        if state is None:
            heard = torch.cat([silence.expand(len(heard), 2, -1), heard], dim=1)[:, :count]
        else:
            cache = state["front_end"].flatten(1)[:, : 2 * len(pieces)].view(-1, 2, len(pieces))
            heard = torch.cat([cache + silence, heard], dim=1)
            cache.copy_(heard[:, count:] - silence)
        return F.pad(heard[:, :count], (0, 16 - len(pieces))), None

    model.encode = encode
    model.ctc_head.weight.data = 2 * torch.eye(len(pieces + unheard), 16)
    model.ctc_head.bias.data = torch.tensor([0.0] * len(pieces) + [-30.0] * len(unheard))
    recognizer = Recognizer(ModelFolder(model, Tokenizer(pieces + unheard, TextConfig(), None), 16000))
    pitches = recognizer.fbank.filters[:, bins].argmax(0) * 16000 / recognizer.fbank.fft_size

    def say(text, loudness=0.3):
        """Each token is 0.08 s of silence and then 0.12 s of its tone."""
        waves = [
            np.sin(2 * np.pi * float(pitches[token]) * np.arange(1920) / 16000)
            for token in recognizer.tokenizer.encode(text)
        ]
        return loudness * np.concatenate([np.pad(wave, (1280, 0)) for wave in waves]).astype(np.float32)

    return recognizer, say
