import logging
from contextlib import closing
from types import SimpleNamespace

import torch

from asr_recipe.train.checkpoints import Progress
from asr_recipe.train.monitor import Monitor, read_metrics
from asr_recipe.train.world import World


def test_a_progress_line_covers_all_the_steps_since_the_last_one(tmp_path, monkeypatch, caplog):
    clock, progress = SimpleNamespace(now=0.0), Progress(planned_steps=9)
    monkeypatch.setattr("asr_recipe.train.monitor.time", SimpleNamespace(monotonic=lambda: clock.now))
    caplog.set_level(logging.INFO)
    with closing(Monitor(tmp_path, World(torch.device("cpu")), progress)) as monitor:
        for seconds, ctc, skipped, print_line in (1, 10, 1, False), (3, 30, 0, True), (2, 50, 0, True):
            clock.now, progress.step = clock.now + seconds, progress.step + 1
            sums = {"frames": 10, "ctc": ctc, "left_out": 0, "skipped": skipped}
            monitor.add({name: torch.tensor(float(value)) for name, value in sums.items()}, audio_seconds=60)
            monitor.flush(0.1, print_line)
    first, second = caplog.messages
    assert "ctc 2.000" in first and " 30 audio s/s" in first and "1 steps skipped" in first
    assert "ctc 5.000" in second and " 30 audio s/s" in second and "skipped" not in second
    assert [row["train/audio_s_per_s"] for row in read_metrics(tmp_path)] == [60, 20, 30]
