import numpy as np
import pytest

from stepkeeper import Checkpointer, Run, StepStatsCollector

TAKERS = {
    "capacity": lambda folder, count: StepStatsCollector(count),
    "keep": lambda folder, count: Checkpointer(folder, keep=count),
    "keep_every": lambda folder, count: Checkpointer(folder, keep_every=count),
    "a step": lambda folder, count: Checkpointer(folder).rewind(count),
    "save_every_steps": lambda folder, count: Run(folder, save_every_steps=count),
}


@pytest.mark.parametrize("name", TAKERS)
def test_every_count_is_read_alike(tmp_path, name):
    take = TAKERS[name]
    take(tmp_path / "plain", 2)
    take(tmp_path / "numpy", np.int64(2))
    for wrong in (2.5, "2", True, np.array(2.0), np.array([1, 2])):
        with pytest.raises(TypeError, match=f"^{name} must be a whole number"):
            take(tmp_path, wrong)
    with pytest.raises(ValueError, match=f"^{name} must be [01] or more"):
        take(tmp_path, -1)
