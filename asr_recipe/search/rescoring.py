"""The second pass: the attention decoder's opinion, and the CTC head's, of a beam search's hypotheses."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_recipe.loss.training import ctc_loss
from asr_recipe.model.asr_model import AsrModel
from asr_recipe.search.hypothesis import Hypothesis, emissions


def second_pass_scores(
    model: AsrModel,
    with_ctc: bool,
    frames: Tensor,
    first_frame: int,
    hypotheses: list[Hypothesis],
    first_pass: Tensor,
    after: Hypothesis | None = None,
) -> Tensor:
    """[K]: the log-probability of each hypothesis's tokens since `after`, given `frames` [T, dim].

    That is the attention decoder's, plus the CTC head's `with_ctc`: the decoder alone is too ready to skip words.

    All are 0, so that the scores `first_pass` [K] stand, where the decoder would only guess: if the first pass heard
    no speech, or heard some before `first_frame`, where the frames begin.
    """
    emitted = [emissions(hypothesis, after) for hypothesis in hypotheses]
    best = emitted[int(first_pass.argmax())]
    if not len(best) or best["frame"][0] < first_frame:
        return torch.zeros_like(first_pass)
    rows = [torch.tensor(row["token"].tolist(), dtype=torch.int64) for row in emitted]
    tokens = pad_sequence(rows, batch_first=True).to(frames.device)
    lengths = tokens.new_tensor([len(frames)]), tokens.new_tensor([len(row) for row in rows])
    scores = model.attention_decoder.log_likelihood(frames[None], lengths[0], tokens, lengths[1])
    if with_ctc:
        log_probs = model.ctc_log_probs(frames).expand(len(rows), -1, -1)
        loss, alignable = ctc_loss(log_probs, tokens, lengths[0].expand(len(rows)), lengths[1])
        scores = scores - loss * alignable.all()  # a transducer can emit more than CTC has frames for
    return scores
