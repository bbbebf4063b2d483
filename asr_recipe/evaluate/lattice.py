"""One utterance's transducer lattice and pruning band, for the report."""

import itertools
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F

from asr_recipe.data.cuts import load_samples, read_cuts
from asr_recipe.errors import UserError
from asr_recipe.evaluate.charts import LatticePicture
from asr_recipe.loss import get_rnnt_prune_ranges, rnnt_loss_smoothed
from asr_recipe.recognizer import Recognizer

READABLE_TOKENS = 20


@torch.no_grad()
def lattice_picture(recognizer: Recognizer, manifest: Path, band_width: int) -> LatticePicture | None:
    """Of the simple loss, which is what chooses the band. None if no early utterance of the manifest suits."""
    model, tokenizer, device = recognizer.model, recognizer.tokenizer, recognizer.device
    cuts = [cut for cut in itertools.islice(read_cuts(manifest), 200) if model.config.transducer and cut.duration < 30]
    candidates = [(cut, ids) for cut in cuts if (ids := tokenizer.encode(cut.supervisions[0].text or ""))]
    for cut, ids in sorted(candidates, key=lambda candidate: abs(len(candidate[1]) - READABLE_TOKENS)):
        with suppress(UserError):
            samples = torch.from_numpy(load_samples(cut, recognizer.sample_rate)).to(device)
            frames, count = model.encode(*recognizer.fbank(samples[None], torch.tensor([len(samples)], device=device)))
            if count.item() == 0:
                continue
            tokens, boundary = torch.tensor([ids], device=device), count.new_tensor([[0, 0, len(ids), int(count)]])
            lm = model.simple_lm(model.predictor(model.predictor.with_start(tokens)))
            _, (label, blank) = rnnt_loss_smoothed(lm, model.simple_am(frames), tokens, 0, 0.25, 0, return_grad=True)
            ranges = get_rnnt_prune_ranges(label, blank, boundary, min(band_width, len(ids) + 1))[0].cpu()
            occupancy = (blank[0] + F.pad(label[0, :, :-1], (0, 0, 0, 1))).cpu().numpy()
            pieces = [tokenizer.pieces[i] for i in ids]
            return LatticePicture(cut.id, pieces, occupancy, ranges[:, 0].numpy(), ranges.shape[1])
    return None
