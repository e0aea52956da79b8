import types

import pytest

from stepkeeper._cli.status import gpu_verdict
from stepkeeper._history import _gauges as gpu
from stepkeeper._history._folder import read_json, write_json
from stepkeeper._history._records import AttemptRecord, Part, RankRecord, TimeSplit


@pytest.mark.parametrize(
    ("busy", "data_secs", "expected"),
    [
        (0.98, 60, "busy: kernels ran 98% of the time"),
        (0.4, 60, "starved: idle 60% of the time; waiting for data takes 60% of the loop"),
        (0.4, 5, "starved: idle 60% of the time; inside the step"),
    ],
)
def test_the_verdict_blames_data_only_if_the_gpu_waited_for_it(busy, data_secs, expected, tmp_path):
    now = TimeSplit(9, 600, {Part.START_UP: 500, Part.TRAINING: 100 - data_secs, Part.DATA: data_secs})
    record = RankRecord(AttemptRecord(1, "token", "host", 1, 1, 0, now), gpu=gpu.GpuUse("card", busy, 10**9))
    write_json(tmp_path / "rank-0.json", record.to_json())
    assert gpu_verdict(read_json(tmp_path / "rank-0.json", RankRecord)).startswith(expected)


def test_the_first_step_and_the_time_after_the_last_do_not_count(monkeypatch):
    load = types.SimpleNamespace(name="card", read=lambda: busy)
    monkeypatch.setattr(gpu, "_load_of", lambda index: load)
    watch = gpu.GpuWatch(types.SimpleNamespace(index=0, peak_bytes=7), first_step=5)
    for step, share in [(5, 0), (5, 0), (6, 1), (6, 0.5), (7, 1), (7, 0.5), (8, 0), (8, 0), (8, 0)]:
        busy = share
        watch.sample(step)
    assert watch.use == ("card", 0.75, 7)
