"""Loss and error rates on the dev sets, shared out over the processes."""

from collections import Counter
from collections.abc import Iterable

import torch

from asr_recipe.data.feeding.augment import Augmenter
from asr_recipe.data.feeding.batch import Batch
from asr_recipe.evaluate.scoring import score
from asr_recipe.loss.training import LossConfig
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.regulariser import INFERENCE
from asr_recipe.recognizer import Recognizer
from asr_recipe.train.monitor import per_frame
from asr_recipe.train.objective import Inputs, objective
from asr_recipe.train.world import World


@torch.no_grad()
def validate(
    folder: ModelFolder, loss: LossConfig, batches: Iterable[Batch], augmenter: Augmenter, world: World
) -> dict[str, float]:
    """Losses per frame at their final weights and with full context, and greedy error rates, if there is audio."""
    recognizer = Recognizer(folder, world.device)
    one = torch.ones((), device=world.device)
    sums: Counter[str] = Counter()
    pairs: list[tuple[str, str]] = []
    for batch in batches:
        batch = batch.to(world.device)
        features, lengths = augmenter(batch, None)
        inputs = Inputs(features, lengths, batch.tokens, batch.token_lengths)
        _, terms = objective(folder.model, loss, inputs, None, INFERENCE, warmth=one, latency_scale=0 * one)
        sums.update({name: value.item() for name, value in terms.items()})
        pairs += zip(batch.texts, (result.text for result in recognizer.transcribe_features(features, lengths)))

    totals: Counter[str] = Counter()
    references, hypotheses = {}, {}
    for rank, (their_sums, their_pairs) in enumerate(world.gather((sums, pairs))):
        totals.update(their_sums)
        for i, pair in enumerate(their_pairs):
            references[f"{rank}-{i}"], hypotheses[f"{rank}-{i}"] = pair
    if not references:
        return {}
    errors = score(references, hypotheses, folder.tokenizer.policy)
    return per_frame(dict(totals), "dev/") | {
        "dev/wer": errors.wer,
        "dev/cer": errors.cer,
        "dev/utterances": len(references),
    }
