"""`stepkeeper inspect`: what a checkpoint holds, and whether it is whole."""

import contextlib
import functools
import itertools
import re
from collections import ChainMap
from pathlib import Path
from typing import Any

from stepkeeper._base import printable
from stepkeeper._buckets import Location, is_url
from stepkeeper._history import RUN_FORMAT_VERSION, Overview, RunFolderError, run_folder_at, spelled
from stepkeeper._ranks import Team
from stepkeeper._run import format_metrics
from stepkeeper.checkpoint import (
    MANIFEST_NAME,
    RUN_STATE_NAME,
    CheckpointError,
    LocalFiles,
    Reader,
    Search,
    Storage,
    storage_at,
)
from stepkeeper.stats import format_table

from .status import format_time


def examine(path: Location, verify: bool) -> dict[str, Any]:
    """Describe the newest whole checkpoint at `path`. With `verify`, check all that are there."""
    describe = functools.partial(_describe, verify=verify)
    faults: list[str] = []
    if storage := directory_at(path):
        search = Search(storage, Team())
        whole = list(itertools.islice(search.newest_first(describe), None if verify else 1))
        faults = [fault.text for fault in search.faults.values()]
    else:
        whole = [describe(Reader(LocalFiles(Path(path))))]
    if not whole:
        raise ValueError("; ".join(faults))
    verified = sorted(each["step"] for each in whole) if verify else []
    return {"version": RUN_FORMAT_VERSION, **whole[0], "verified": verified, "damaged": faults}


def as_text(found: dict[str, Any]) -> str:
    import tqdm

    size = tqdm.tqdm.format_sizeof(found["bytes"], "B")
    facts = [f"step {found['step']:,}", format_time(found["time"]), size]
    if found["ranks"] > 1:
        facts.append(f"{found['ranks']} ranks")
    facts += format_metrics(found["metrics"])
    lines = [found["path"], ", ".join(facts), f"holds: {', '.join(found['names'])}"]
    arrays = [[name, each["dtype"], str(tuple(each["shape"]))] for name, each in found["signature"].items()]
    sections = ["\n".join(map(printable, lines))]
    if arrays:
        sections.append(format_table([["array", "dtype", "shape"], *arrays], text_columns=3))
    if found["verified"]:
        sections.append(f"every checksum holds in: {', '.join(f'step-{step}' for step in found['verified'])}")
    return "\n\n".join(sections)


def directory_at(location: Location) -> Storage | None:
    """The checkpoints of the run or the directory at `location`, or None if that is one checkpoint."""
    run = run_folder_at(location)
    run.require()
    itself = storage_at(location)
    for storage in (run.storage, itself):
        with contextlib.suppress(NotADirectoryError):
            if storage.committed():
                return storage
    if is_url(location):
        if itself.readable():
            return itself
    elif (location / MANIFEST_NAME).exists() or re.search(r"step-[0-9]+$", location.name):
        return None
    with contextlib.suppress(RunFolderError):
        if own := Overview(run).newest.trainer_checkpoint:
            raise CheckpointError(
                f"the checkpoint of this run is the trainer's own, to be opened with it: {own}"
            )
    raise ValueError(f"there is no checkpoint in {str(location)!r}")


def _describe(reader: Reader, verify: bool) -> dict[str, Any]:
    manifest = reader.manifest
    if verify:
        reader.verify()
    # The stages of a pipeline, and ZeRO's ranks, each have arrays of their own.
    views = [reader.as_rank(role[0]).arrays_by_label() for role in reader.roles(without=RUN_STATE_NAME)]
    arrays = sorted(ChainMap(*views).items())
    signature = {label: {"dtype": array.dtype, "shape": list(array.shape)} for label, array in arrays}
    return {
        "path": reader.location,
        "step": manifest.step,
        "time": manifest.time,
        "ranks": manifest.ranks,
        "bytes": sum(file.size for file in manifest.files),
        "metrics": spelled(manifest.metrics),
        "names": list(dict.fromkeys(tree.name for tree in manifest.state)),
        "signature": signature,
    }
