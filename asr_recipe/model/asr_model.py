"""An encoder with its heads."""

import torch
from torch import Tensor, nn

from asr_recipe.features import NUM_BINS
from asr_recipe.model.attention_decoder import AttentionDecoder
from asr_recipe.model.blocks import scaled_linear
from asr_recipe.model.config import ModelConfig
from asr_recipe.model.heads import Joiner, Predictor
from asr_recipe.model.regulariser import INFERENCE, Regulariser
from asr_recipe.model.streaming import Chunking, State
from asr_recipe.model.zipformer import Zipformer


class AsrModel(nn.Module):
    """A head's attributes exist only if the config asks for it. Only a `Regulariser` makes a pass random."""

    TOKEN_ROWS = (  # weights with a row for each token
        *("predictor.embedding", "joiner.output", "simple_", "ctc_head"),
        *("attention_decoder.embedding", "attention_decoder.output"),
    )

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Zipformer(config.encoder, config.causal)
        if config.normalise_features:
            self.register_buffer("feature_mean", torch.zeros(NUM_BINS))
            self.register_buffer("feature_scale", torch.ones(NUM_BINS))
        if config.transducer:
            self.predictor = Predictor(config.vocab_size, config.predictor_dim, config.context_size)
            self.joiner = Joiner(self.encoder.dim, config.predictor_dim, config.joiner_dim, config.vocab_size)
            # The simple loss's own joiner, which picks the pruning band. Searches do not use it.
            self.simple_am = scaled_linear(self.encoder.dim, config.vocab_size, 0.25)
            self.simple_lm = scaled_linear(config.predictor_dim, config.vocab_size, 0.25)
        if config.ctc:
            self.ctc_head = nn.Linear(self.encoder.dim, config.vocab_size)
        if config.durations:
            self.duration_head = nn.Linear(config.joiner_dim, len(config.durations))  # beside the joiner's output
        if config.attention_decoder:
            self.attention_decoder = AttentionDecoder(config, self.encoder.dim)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def set_feature_statistics(self, mean: Tensor, deviation: Tensor) -> None:
        self.feature_mean.copy_(mean)
        # Never amplify: bins that are nearly constant in training, as in upsampled audio, may not be so later.
        self.feature_scale.copy_(1 / deviation.clamp(min=1.0))

    def encode(
        self,
        features: Tensor,
        lengths: Tensor,
        chunking: Chunking | None = None,
        state: State | None = None,
        regulariser: Regulariser = INFERENCE,
    ) -> tuple[Tensor, Tensor]:
        """Raw filterbank features to encoder frames; see `Zipformer.forward`."""
        if self.config.normalise_features:
            features = (features - self.feature_mean) * self.feature_scale
        return self.encoder(features, lengths, chunking, state, regulariser)

    def ctc_log_probs(self, frames: Tensor, regulariser: Regulariser = INFERENCE) -> Tensor:
        return self.ctc_head(regulariser.dropout(frames, 0.1, shared_over_time=False)).float().log_softmax(-1)
