"""Whether the GPU was busy or starved, and of what."""

from stepkeeper._history import START_UP, TRAINING, RankRecord

_BUSY = 0.85


def gpu_verdict(record: RankRecord) -> str:
    """Empty for a run without a GPU."""
    if not (gpu := record.gpu):
        return ""
    about = f"{gpu.name}, at most {gpu.peak_bytes / 1e9:.3g} GB allocated"
    if gpu.busy >= _BUSY:
        return f"busy: kernels ran {gpu.busy:.0%} of the time, so the host's waits cost little ({about})"
    parts = {name: secs for name, secs in record.attempt.now.parts.items() if name != START_UP}
    total = sum(parts.values()) or 1
    secs, name = max(((secs, name) for name, secs in parts.items() if name != TRAINING), default=(0, ""))
    cause = (
        f"{name} takes {secs / total:.0%} of the loop"
        if secs / total >= (1 - gpu.busy) / 2
        else "inside the step the host does not launch work fast enough"
    )
    return f"starved: idle {1 - gpu.busy:.0%} of the time; {cause} ({about})"
