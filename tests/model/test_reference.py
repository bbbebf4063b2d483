"""The model against icefall's own outputs."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from asr_recipe.config import load_config
from asr_recipe.export.icefall import import_icefall
from asr_recipe.features import PADDING, Fbank
from asr_recipe.loss import rnnt_loss
from asr_recipe.loss.training import LossConfig, ctc_loss, transducer_losses
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.model.heads import Predictor
from asr_recipe.model.streaming import Chunking

UTTERANCES = [f"utt{i}" for i in range(7)]
MODES = [
    ("noncausal", "full", None),
    ("causal", "full", None),
    ("causal", "chunk16_left64", Chunking(16, 64)),
    ("causal", "chunk32_left128", Chunking(32, 128)),
    ("causal", "chunk16_left64_pad30", Chunking(16, 64)),
]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def inputs(reference):
    return load_file(reference / "zipformer/inputs.safetensors")


@pytest.fixture(scope="module")
def models(reference):
    def load(name, file):
        folder = reference / "zipformer" / name
        model = import_icefall(folder / file, folder / "tokens.txt", folder / "config.json").model
        return model, load_file(folder / "outputs.safetensors")

    return {"noncausal": load("noncausal", "epoch-3.pt"), "causal": load("causal", "pretrained.pt")}


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def padded(rows, value=0):
    return pad_sequence(rows, batch_first=True, padding_value=value), torch.tensor([len(row) for row in rows])


@pytest.mark.parametrize(("kind", "mode", "chunking"), MODES)
@pytest.mark.parametrize("together", [False, True])
def test_encoder_and_each_stack(models, inputs, kind, mode, chunking, together):
    model, expected = models[kind]
    seen, parts = {}, {"embed": model.encoder.front_end}
    parts |= {f"{mode}.stack{j}": stack for j, stack in enumerate(model.encoder.stacks)}
    hooks = [part.register_forward_hook(lambda _, __, y, n=name: seen.update({n: y})) for name, part in parts.items()]
    tail = torch.full((30 if "pad30" in mode else 0, 80), PADDING)
    for names in [UTTERANCES] if together else [[name] for name in UTTERANCES]:
        features, lengths = padded([torch.cat([inputs[f"{name}.features"], tail]) for name in names], value=7.0)
        frames, counts = model.encode(features, lengths, chunking)
        assert counts.tolist() == model.encoder.output_frames(lengths).tolist()
        seen["embed"] = seen["embed"][0]
        for i, name in enumerate(names):
            close(frames[i, : counts[i]], expected[f"{name}.{mode}.encoder_out"], 1e-4)
            for part in parts if "pad30" not in mode else ():
                close(seen[part][i, : len(expected[f"{name}.{part}"])], expected[f"{name}.{part}"], 1e-4)
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("kind", ["noncausal", "causal"])
def test_encoder_from_waveforms(models, inputs, kind):
    model, expected = models[kind]
    frames, counts = model.encode(*Fbank()(*padded([inputs[f"{name}.waveform"] / 32768 for name in UTTERANCES])))
    for i, name in enumerate(UTTERANCES):
        close(frames[i, : counts[i]], expected[f"{name}.full.encoder_out"], 1e-3)


@pytest.mark.parametrize("kind", ["noncausal", "causal"])
@pytest.mark.parametrize("together", [False, True])
def test_heads_and_losses(models, kind, together):
    model, expected = models[kind]
    close(model.predictor(expected["decoder_step.contexts"])[:, 0], expected["decoder_step.out"], 3e-4)
    for names in [UTTERANCES] if together else [[name] for name in UTTERANCES]:
        frames, counts = padded([expected[f"{name}.full.encoder_out"] for name in names], value=3.0)
        tokens, token_counts = padded([expected[f"{name}.targets"] for name in names])
        predicted, joiner = model.predictor(model.predictor.with_start(tokens)), model.joiner
        am, lm, log_probs = model.simple_am(frames), model.simple_lm(predicted), model.ctc_log_probs(frames)
        projected = joiner.encoder_proj(frames), joiner.predictor_proj(predicted)
        logits = joiner(projected[0][:, :, None], projected[1][:, None])
        boundary = torch.stack([0 * counts, 0 * counts, token_counts, counts], dim=1)
        batch = tokens, counts, token_counts
        simple, pruned, _ = transducer_losses(
            LossConfig(), am, lm, *projected, joiner.output.weight, joiner.output.bias, *batch, torch.tensor(0.0)
        )
        losses = {"simple": simple, "pruned": pruned, "ctc": ctc_loss(log_probs, *batch)[0]}
        losses["full"] = rnnt_loss(logits, tokens, 0, boundary, reduction="none")
        outputs = {"decoder_out": predicted, "simple_am": am, "simple_lm": lm, "ctc_log_probs": log_probs}
        for i, name in enumerate(names):
            for key, value in outputs.items():
                close(value[i, : len(expected[f"{name}.{key}"])], expected[f"{name}.{key}"], 3e-4)
            for key, value in losses.items():
                wanted = expected[f"{name}.{key}_loss"]
                close(value[i], wanted, 1e-4 * max(1, abs(wanted.item())))
            if name == "utt2":
                close(logits[i, : counts[i], : token_counts[i] + 1], expected["utt2.joiner_logits"], 3e-4)


@pytest.mark.parametrize("context", [1, 3])
def test_predictor_with_other_contexts(reference, context):
    stored = load_file(reference / "training/heads.safetensors")
    case = {key.split(".", 1)[1]: value for key, value in stored.items() if key.startswith(f"decoder_context{context}")}
    tokens, expected = case.pop("input"), case.pop("output")
    predictor = Predictor(*case["embedding.weight"].shape, context)
    predictor.load_state_dict(case)
    close(predictor(torch.nn.functional.pad(tokens, (context - 1, 0), value=-1)), expected, 1e-5)


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        ("s", [23_285_615, 23_627_887, 23_414_115, 22_118_279, 30_167_139]),
        ("m", [65_549_011, 66_110_931, 65_805_511, 64_250_603, 73_412_551]),
        ("l", [148_439_574, 149_281_046, 148_824_074, 147_010_094, 157_285_130]),
    ],
)
def test_presets_have_icefalls_parameter_counts(size, counts):
    config = load_config({"recipe": "librispeech", "model": size}).model
    unused = sum(shape.layers * shape.dim for shape in config.encoder.stacks())  # icefall's idle bypass_scale
    variants = [{}, {"causal": True}, {"ctc": True}, {"ctc": True, "transducer": False}]
    for changes, count in zip([*variants, {"vocab_size": 4336, "context_size": 1}], counts, strict=True):
        with torch.device("meta"):
            model = AsrModel(type(config)(**vars(config) | changes))
        assert sum(parameter.numel() for parameter in model.parameters()) == count - unused
