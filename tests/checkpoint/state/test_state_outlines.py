"""A dict that a save recalls from the one before must be stored as a first save would store it."""

import numpy as np
import pytest
from checkpoint_support import exact, read_manifest, save

from stepkeeper import Checkpointer

torch = pytest.importorskip("torch")

EDITS = {
    "values": lambda state, weights: weights["3"].__imul__(2),
    "shape": lambda state, weights: weights.update({"3": weights["3"].reshape(4)}),
    "order": lambda state, weights: weights.update({"3": weights["3"].T}),
    "kind": lambda state, weights: weights.update({"3": 1.5}),
    "key": lambda state, weights: weights.update(new=weights.pop("19")),
    "tied within": lambda state, weights: weights.update({"3": weights["4"]}),
    "untied": lambda state, weights: weights.update({"1": weights["1"] + 1}),
    "tied to an earlier name": lambda state, weights: state.update(before=weights["3"]),
    "tied to a later name": lambda state, weights: state.update(after=weights["3"]),
    "a number's type": lambda state, weights: state["counts"][5].update(count=True),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_any_change_is_seen(tmp_path, convert, edit):
    weights = {str(at): convert(np.arange(4.0).reshape(2, 2) + at) for at in range(20)}
    weights["1"] = weights["0"]
    counts = {at: {"count": 1} for at in range(20)}
    state = {"before": None, "weights": weights, "counts": counts, "after": None}
    with Checkpointer(tmp_path / "often") as checkpointer:
        checkpointer.save(0, state)
        edit(state, weights)
        checkpointer.save(1, state)
        checkpointer.restore(restored := dict.fromkeys(state))
    save(tmp_path / "once", state)
    often, once = (read_manifest(tmp_path / each / "step-1") for each in ("often", "once"))
    assert (often["state"], often["files"]) == (once["state"], once["files"])
    assert exact(restored) == exact(state)


def test_nothing_is_tied_to_an_array_of_the_last_save(tmp_path):
    class Buffer:
        data = np.zeros((20, 5))

        def state_dict(self):
            return {"filled": {str(at): row[:0] for at, row in enumerate(self.data)}}

        load_state_dict = dict

    class Totals(Buffer):
        def state_dict(self):
            return [np.ones(10) for _ in range(100)]

    with Checkpointer(tmp_path) as checkpointer:
        for step in range(3):
            checkpointer.save(step, {"buffer": Buffer(), "totals": Totals()})
        assert len(checkpointer.signature()) == 120
