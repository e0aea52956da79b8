"""`stepkeeper status`, for people and for programs."""

import itertools
import textwrap
import time
from typing import Any

from stepkeeper._base import format_secs, printable
from stepkeeper._history import KILLED, RUN_FORMAT_VERSION, AttemptRecord, Crash, Overview, Part, RankRecord
from stepkeeper._run import Progress, format_metrics, format_rate
from stepkeeper.checkpoint import account_of
from stepkeeper.stats import Summary, format_table

from .slowest import costs_per_step, slowest_rank

_SHOWN = 8  # checkpoints, and columns by rank
_SHOWN_ROWS = 20
_ENDING_WIDTH = 44

# A GPU that runs kernels for this share of the time is not waiting for the host.
_BUSY = 0.85


def as_json(overview: Overview) -> dict[str, Any]:
    lead, loss, slowest = overview.lead, overview.largest_loss(), slowest_rank(overview)
    attempts = zip(overview.history.attempts, overview.accounts, strict=True)
    return {
        "version": RUN_FORMAT_VERSION,
        "run": overview.folder.location,
        "state": overview.state,
        "ending": overview.ending and overview.ending._asdict(),
        "restarting": overview.is_restarting,
        "updated": overview.last.updated,
        "step": overview.step,
        "epoch": overview.newest.epoch,
        "total_steps": overview.newest.total_steps,
        "steps_per_sec": overview.steps_per_sec,
        "overdue_secs": overview.overdue_secs,
        "stopping": overview.stopping,
        "metrics": overview.newest.latest,
        "checkpoints": overview.checkpoints,
        "trainer_step": overview.trainer_step,
        "trainer_checkpoint": overview.newest.trainer_checkpoint,
        "best_step": overview.newest.best_step,
        "diverged": overview.diverged and overview.diverged._asdict(),
        "disk_trouble": overview.disk_trouble,
        "wall_secs": overview.account.secs,
        "parts": {name: secs for name, secs, _ in overview.parts()},
        "largest_loss": loss and loss[0],
        "gpu": lead.gpu and lead.gpu._asdict(),
        "lost_steps": overview.account.lost_steps,
        "crashes": [each._asdict() | {"ending": each.ending._asdict()} for each in overview.crashes],
        "rescued_step": overview.rescued_step,
        "idle_secs": overview.account.idle_secs,
        "attempts": [_attempt(each) | {"lost_steps": account.lost_steps} for each, account in attempts],
        "ranks": [
            {"rank": rank, **_attempt(record.attempt), "stats": [row._asdict() for row in record.rows]}
            for rank, record in overview.ranks.items()
        ],
        "slowest": slowest and slowest._asdict(),
        "damaged": overview.history.faults,
    }


def as_text(overview: Overview) -> str:
    time_rows = [[name, format_secs(secs), f"{share:.1%}"] for name, secs, share in overview.parts()]
    sections = [
        "\n".join(f"{name:<19}{printable(text)}" for name, text in facts(overview).items()),
        format_table([["wall time", format_secs(overview.account.secs), ""], *time_rows], text_columns=1),
    ]
    if overview.crashes:
        count = len(overview.crashes)
        title = f"The last {_SHOWN} of {count:,} crashes" if count > _SHOWN else "Crashes"
        sections.append(f"{title}\n" + format_table(crash_table(overview.crashes[-_SHOWN:]), text_columns=2))
    if rows := overview.lead.rows:
        largest = set(sorted(rows, key=lambda row: -row.total_secs)[:_SHOWN_ROWS])
        more = f"\nand {len(rows) - len(largest):,} more: see --json" if len(rows) > len(largest) else ""
        sections.append(f"{records_title(overview)}\n{Summary(row for row in rows if row in largest)}{more}")
    if overview.detailed.ranks > 1:
        sections.append("Time per step, by rank\n" + format_table(rank_table(overview), text_columns=3))
    return "\n\n".join([*sections, *map(printable, overview.history.faults)])


def facts(overview: Overview) -> dict[str, str]:
    """The head of both the status and the report."""
    diverged = overview.diverged
    found = {
        "state": _state(overview),
        "stopping": overview.stopping or "",
        "disk": overview.disk_trouble or "",
        "diverged": account_of(diverged, overview.checkpoints, overview.storage) if diverged else "",
        "other ranks": _other_endings(overview),
        "progress": _progress(overview),
        "metrics": "  ".join(format_metrics(overview.newest.latest)),
        "checkpoints": _checkpoints(overview),
        "rescued": _rescued(overview),
        "attempts": _attempts(overview),
        "most time lost to": _largest_loss(overview),
        "GPU": gpu_verdict(overview.lead),
        "ranks": str(slowest_rank(overview) or ""),
    }
    return {name: text for name, text in found.items() if text}


def records_title(overview: Overview) -> str:
    return f"Records of attempt {overview.detailed.number}" + (", rank 0" * (overview.detailed.ranks > 1))


def crash_table(crashes: list[Crash]) -> list[list[str]]:
    table = [["attempt", "ending", "at step", "steps lost", "work lost", "until it trained again"]]
    for crash in crashes:
        least = at_least(not crash.is_exact)
        ending = printable(textwrap.shorten(str(crash.ending), _ENDING_WIDTH, placeholder=" ..."))
        losses = f"{crash.step:,}", f"{crash.lost_steps:,}", format_secs(crash.lost_secs)
        restart = "-" if crash.restart_secs is None else format_secs(crash.restart_secs)
        table.append([str(crash.attempt), ending, *(least + each for each in losses), restart])
    return table


def rank_table(overview: Overview) -> list[list[str]]:
    costs = {rank: costs_per_step(record) for rank, record in overview.ranks.items()}
    recorded = itertools.chain(*costs.values())
    largest = {name: max(each.get(name, 0) for each in costs.values()) for name in recorded}
    names = sorted(largest, key=lambda name: -largest[name])[:_SHOWN]
    table = [["rank", "host", "ending", "steps", *names]]
    for rank in range(overview.detailed.ranks):
        if record := overview.ranks.get(rank):
            attempt = record.attempt
            times = [format_secs(costs[rank].get(name, 0)) for name in names]
            ending = attempt.ending.kind if attempt.ending else "-"
            table.append([str(rank), attempt.host, ending, f"{attempt.steps_taken:,}", *times])
        else:
            table.append([str(rank), "no record", "-", "-", *("-" for _ in names)])
    return table


def format_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))


def at_least(is_lower_bound: bool) -> str:
    return "at least " * is_lower_bound


def losses_are(overview: Overview) -> str:
    return at_least(any(map(overview.was_cut_off, overview.history.attempts)))


def _progress(overview: Overview) -> str:
    newest, rate = overview.newest, overview.steps_per_sec
    progress_now = Progress(overview.step, newest.total_steps, rate)
    progress = [at_least(overview.was_cut_off(overview.history.last_entered)) + progress_now.position()]
    if newest.epoch:
        progress.append(f"epoch {newest.epoch:,}")
    if secs := overview.overdue_secs:
        return ", ".join([*progress, f"no step has ended for {format_secs(round(secs))}"])
    if rate:
        progress.append(format_rate(rate))
    if overview.state == "running" and progress_now.secs_left and not overview.stopping:
        progress.append(f"{format_secs(progress_now.secs_left)} left")
    return ", ".join(progress)


def _checkpoints(overview: Overview) -> str:
    steps, best = overview.checkpoints, overview.newest.best_step
    if not steps and overview.trainer_step is not None:
        return (
            f"{overview.trainer_step}, the trainer's own {overview.newest.trainer_checkpoint or ''}".rstrip()
        )
    labels = {step: str(step) for step in steps[-_SHOWN:]}
    if overview.diverged:
        labels |= {step: f"{step} (diverged)" for step in labels if step > overview.diverged.sound_step}
        labels[overview.diverged.sound_step] = str(overview.diverged.sound_step)
    if best is not None:
        labels[best] = f"{best} (best)"
    shown = [labels.get(step, "...") for step in steps]
    text = ", ".join(label for label, _ in itertools.groupby(shown)) or "none"
    if steps and not overview.newest.has_state:
        text += " (the state is empty, so they hold only the counts)"
    return text


def _rescued(overview: Overview) -> str:
    step = overview.rescued_step
    return "" if step is None else f"step {step:,}, which the next attempt commits and goes on from"


def _state(overview: Overview) -> str:
    last, ago = overview.last, format_secs(max(round(overview.silent_secs), 1))
    if overview.state == "running":
        doing = "starting" if last.first_step is None else "running"
        return f"{doing} on {last.host}, pid {last.pid}; heard from {ago} ago"
    if overview.state == "silent":
        return f"silent for {ago} on {last.host}, pid {last.pid}: frozen, or killed on another machine"
    when = format_time(last.updated)
    if overview.state == "killed":
        when = f"last heard from {when}"
    if overview.is_restarting:
        return f"{overview.ending}; {when}; its launcher, pid {last.launcher_pid}, is starting it again"
    return f"{overview.ending}; {when}"


def _other_endings(overview: Overview) -> str:
    """The endings that differ from rank 0's, other than those that only name the rank that failed."""
    if overview.detailed is not overview.last or overview.last.ending is None:
        return ""
    ranks: dict[str, list[int]] = {}
    for rank, record in overview.ranks.items():
        ending = record.attempt.ending or KILLED
        if ending != overview.last.ending and not ending.blames_a_rank:
            ranks.setdefault(str(ending), []).append(rank)
    rarest = sorted(ranks.items(), key=lambda item: len(item[1]))[:3]
    texts = [f"rank {one}{f' and {len(rest)} more' if rest else ''} {why}" for why, (one, *rest) in rarest]
    return "; ".join(texts)


def _attempts(overview: Overview) -> str:
    *earlier, last = overview.history.attempts
    return f"{last.number:,}" + (f"; the one before this: {earlier[-1].ending}" if earlier else "")


def _largest_loss(overview: Overview) -> str:
    if not (loss := overview.largest_loss()):
        return ""
    name, secs, share = loss
    if name == Part.LOST:
        name += f" ({losses_are(overview)}{overview.account.lost_steps:,} of them)"
    return f"{name}: {format_secs(secs)}, {share:.0%} of the wall time"


def _attempt(attempt: AttemptRecord) -> dict[str, Any]:
    plain = {name: getattr(attempt, name) for name in ("number", "host", "pid", "started", "first_step")}
    ending = attempt.ending and attempt.ending._asdict()
    return plain | {"last_step": attempt.now.step, "wall_secs": attempt.now.secs, "ending": ending}


def gpu_verdict(record: RankRecord) -> str:
    """Empty for a run without a GPU."""
    if not (gpu := record.gpu):
        return ""
    about = f"{gpu.name}, at most {gpu.peak_bytes / 1e9:.3g} GB allocated"
    if gpu.busy >= _BUSY:
        return f"busy: kernels ran {gpu.busy:.0%} of the time, so the host's waits cost little ({about})"
    parts = {name: secs for name, secs in record.attempt.now.parts.items() if name != Part.START_UP}
    total = sum(parts.values()) or 1
    secs, name = max(((secs, name) for name, secs in parts.items() if name != Part.TRAINING), default=(0, ""))
    cause = "inside the step the host does not launch work fast enough"
    if secs / total >= (1 - gpu.busy) / 2:
        cause = f"{name} takes {secs / total:.0%} of the loop"
    return f"starved: idle {1 - gpu.busy:.0%} of the time; {cause} ({about})"
