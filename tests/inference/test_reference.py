import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

MODES = [
    ("noncausal", "full", {}),
    ("causal", "chunk16_left64_pad30", {"chunk_size": 16, "left_context": 64}),
]


@pytest.mark.parametrize(("model", "mode", "options"), MODES)
def test_a_padded_batch_gives_icefalls_results_for_lone_utterances(
    synthetic, utterances, decoding, model, mode, options
):
    features = [features for _, features in utterances.values()]
    batch = pad_sequence(features, batch_first=True, padding_value=7.0), torch.tensor(list(map(len, features)))
    expected = [decoding[model][name][mode] for name in utterances]

    def decode(method, **more):
        return synthetic[model].transcribe_features(*batch, method, **options, **more)

    greedy = decode(None)
    assert [result.token_ids for result in greedy] == [case["greedy"] for case in expected]
    assert [result.token_frames for result in greedy] == [case["greedy_frames"] for case in expected]
    assert [result.token_ids for result in decode("ctc_greedy")] == [case["ctc_greedy"] for case in expected]
    three = decode("greedy", max_symbols_per_frame=3)
    assert [result.token_ids for result in three] == [case["greedy_max3"] for case in expected]
