"""The quick reader of metrics gives what the plain one does."""

import json
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from memory_support import folder_in_memory

from stepkeeper._history import RunFolder, _metrics_file, read_columns, read_metrics, spelled

names = st.sampled_from(["loss", "loss", "loss", "val/é", 'a "quote"', "metric_0", "\ud83d"])
rows = st.dictionaries(names, st.floats() | st.integers(-(2**63), 2**63 - 1), max_size=2)
faults = st.sampled_from([""] * 20 + ["a note", '{"step": 3, "wall_t', "[1]", " "])


@given(st.lists(st.tuples(rows, faults), min_size=20, max_size=40), st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_file_gives_the_same_values(lines, line_end):
    text = "".join(
        json.dumps({"step": step, "wall_time": 1.5, **spelled(row)}) + line_end + (fault and fault + line_end)
        for step, (row, fault) in enumerate(lines)
    )
    logged = [
        (name, step, float(value)) for step, (row, _) in enumerate(lines) for name, value in row.items()
    ]
    with folder_in_memory() as folder, mock.patch.object(_metrics_file, "_CHUNK_BYTES", 200):
        (folder / "metrics.jsonl").write_text(text, newline="")
        assert sum(map(len, read_metrics(RunFolder(folder)))) == len(lines)
        found = [
            (name, int(step), float(value))
            for names, column in read_columns(RunFolder(folder))
            for name in names
            for step, value in zip(*column(name), strict=True)
        ]
    np.testing.assert_equal(*(sorted(each, key=lambda row: row[:2]) for each in (found, logged)))
