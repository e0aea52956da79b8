"""Measuring stepkeeper and its peers side by side, and printing the ratios."""

import os
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from shortfalls import limit_for

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from offline_support import LOOPBACK_ONLY

os.environ |= LOOPBACK_ONLY  # a wait for a name server would count against a peer under torchrun

_missed: list[str] = []


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int = 9) -> dict[str, float]:
    """Each contender's median measurement. They take turns, in rotating order, so drift hits all alike."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def report(
    what: str, ours: float, peer_name: str, peer: float, target: float | None, unit: str = "s"
) -> None:
    """Print ours as a ratio to the peer's. `target` is the largest ratio that we aim for, if there is one."""
    ratio, verdict = ours / peer, ""
    if target is not None:
        verdict = f"  target {target:g}x: {'met' if ratio <= target else 'MISSED'}"
        limit = limit_for(f"{what}, against {peer_name}")
        if limit and ratio > target:
            verdict += f", and {'within' if ratio <= limit else 'BEYOND'} its limit of {limit:g}x"
        if ratio > (limit or target):
            _missed.append(what)
    print(f"{what}: {_show(ours, unit)}, {peer_name} {_show(peer, unit)}, {ratio:.3g}x{verdict}", flush=True)


def finish() -> None:
    """Exit with a status that says whether every figure met its target, or else its limit."""
    sys.exit(f"missed: {'; '.join(_missed)}" if _missed else 0)


def _show(value: float, unit: str) -> str:
    for prefix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1), ("m", 1e-3), ("u", 1e-6)):
        if abs(value) >= size and (unit != "s" or size <= 1):
            return f"{value / size:.4g} {prefix}{unit}"
    return f"{value * 1e9:.4g} n{unit}"
