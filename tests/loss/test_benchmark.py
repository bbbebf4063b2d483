import json
import sys
from functools import partial

from asr_recipe.loss.training import LossConfig
from benchmarks import loss


def test_the_benchmark_ends_with_one_json_line(tmp_path, monkeypatch, capsys):
    batches = tmp_path / "batches.json"
    batches.write_text(json.dumps({"short": [[[47, 3], [31, 2]], [[63, 0]]], "loss_2": [[[47, 3]]]}))
    assert loss.read_workload(batches, "short") == [[[10, 3], [6, 2]], [[14, 0]]]
    assert loss.read_workload(batches, "loss_2") == [[[47, 3]]]
    monkeypatch.setattr(sys, "argv", ["loss", "--batches", str(batches), "--workload", "short", "--vocab-size", "40"])
    loss.main()
    assert {"ms_per_step", "peak_gb"} <= json.loads(capsys.readouterr().out.splitlines()[-1]).keys()


def test_each_batch_is_rehearsed_recorded_and_then_timed_as_a_replay(graph_device):
    frames = []

    def counted(*inputs):
        frames.append(inputs[0].shape[1])
        return loss.pruned_loss(LossConfig(), *inputs)

    make_inputs = partial(loss.random_inputs, vocab_size=9, joiner_dim=8, device=graph_device)
    loss.measure(counted, [[[5, 2], [3, 1]], [[4, 3]]], make_inputs, graph_device, graph=True)
    assert frames == [5, 5, 5, 5, 4, 4]
