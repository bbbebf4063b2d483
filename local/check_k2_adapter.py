"""Check the k2 adapter, on a real k2, against tests/reference/losses. `test_k2.sh` runs this under Python 3.9."""

import json
import runpy
from pathlib import Path

import k2
import torch
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "tests/reference/losses"
k2_losses = runpy.run_path(str(ROOT / "asr_recipe/loss/k2_adapter.py"))["k2_losses"]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def gradients(case, loss, *names):
    return torch.autograd.grad(loss, [case[name] for name in names], case["loss_weights"], retain_graph=True)


def losses(case, fastemit=0.0):
    """Run the adapter with a joiner that looks up the case's full logits."""
    batch, _, positions, size = case["full_logits"].shape

    def joiner(frame, position):
        return frame.unflatten(-1, (positions, size)).take_along_dim(position[..., None], -2)[..., 0, :]

    return k2_losses(
        case["am"],
        case["lm"],
        case["full_logits"].flatten(2),
        torch.arange(positions)[:, None].expand(batch, -1, -1),
        joiner,
        case["symbols"],
        case["boundary"][:, 3],
        case["boundary"][:, 2],
        prune_range=max(case["s_range"], case["returned_range_width"]),
        fastemit=fastemit,
        **{key: case[key] for key in ("rnnt_type", "lm_only_scale", "am_only_scale", "delay_penalty")},
    )


def check_reference(case):
    simple, pruned = losses(case)
    close(simple, case["simple_loss"])
    close(gradients(case, simple, "am", "lm"), (case["grad_am"], case["grad_lm"]))
    if case["ranges_tie_free"]:
        close(pruned, case["pruned_loss"])
        (gradient,) = gradients(case, pruned, "full_logits")
        close(gradient.take_along_dim(case["ranges"][..., None], 2), case["grad_pruned_logits"])


def check_fastemit(case):
    """It keeps the loss, and adds to the gradient that of the label arcs, weighted by their occupancies."""
    arguments = (case[key] for key in ("lm", "am", "symbols", "termination_symbol", "lm_only_scale", "am_only_scale"))
    px, _ = k2.get_rnnt_logprobs_smoothed(*arguments, case["boundary"], case["rnnt_type"])
    (of_labels,) = gradients(case, -(px.clamp(min=-1e4) * case["px_grad"]).sum((1, 2)), "am")
    simple, _ = losses(case, fastemit=0.5)
    close(simple, case["simple_loss"])
    close(gradients(case, simple, "am")[0], case["grad_am"] + 0.5 * of_labels)


def check_empty_transcripts_and_filler(case):
    boundary = case["boundary"].clone()
    boundary[:, 2] = boundary[0, 3] = 0
    empty = {"lm": case["lm"][:, :1], "full_logits": case["full_logits"][:, :, :1], "symbols": case["symbols"][:, :0]}
    _, pruned = losses({**case, **empty, "boundary": boundary})
    blank = case["full_logits"][:, :, 0].log_softmax(2)[:, :, 0]
    close(pruned, -(blank * (torch.arange(blank.shape[1]) < boundary[:, 3:])).sum(1))


def main():
    tensors = load_file(REFERENCE / "losses.safetensors")
    for name, case in json.loads((REFERENCE / "cases.json").read_text()).items():
        case.update({key.split(".")[1]: torch.tensor(x) for key, x in tensors.items() if key.split(".")[0] == name})
        for leaf in ("am", "lm", "full_logits"):
            case[leaf].requires_grad_()
        check_reference(case)
        if case["k2_1_23_4"] == "identical":  # this check calls k2 without the adapter's padding
            check_fastemit(case)
        check_empty_transcripts_and_filler(case)
        print(f"{name}: ok")


if __name__ == "__main__":
    main()
