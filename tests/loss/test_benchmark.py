import json
import sys

from benchmarks import loss


def test_the_benchmark_ends_with_one_json_line(tmp_path, monkeypatch, capsys):
    batches = tmp_path / "batches.json"
    batches.write_text(json.dumps({"short": [[[47, 3], [31, 2]], [[63, 0]]], "loss_2": [[[47, 3]]]}))
    assert loss.read_workload(batches, "short") == [[[10, 3], [6, 2]], [[14, 0]]]
    assert loss.read_workload(batches, "loss_2") == [[[47, 3]]]
    monkeypatch.setattr(sys, "argv", ["loss", "--batches", str(batches), "--workload", "short", "--vocab-size", "40"])
    loss.main()
    assert {"ms_per_step", "peak_gb"} <= json.loads(capsys.readouterr().out.splitlines()[-1]).keys()
