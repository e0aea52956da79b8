"""`stepkeeper report`: one page that needs nothing else."""

import html
import itertools
import string
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

from plotly.offline import get_plotlyjs

from stepkeeper._base import format_secs, printable
from stepkeeper._history import BinnedCurve, Overview, Part

from . import comparison, plots, status
from .plots import read_curves

_PARTS: dict[str, tuple[str, str]] = {
    Part.TRAINING: ("#2563c9", "steps that count"),
    Part.DATA: ("#e9a23b", "the loop waited for its next batch"),
    Part.EPOCH_END: ("#5bb6c9", "the code below the batch loop"),
    Part.STALLS: ("#8a5cc7", "copying the state, and waiting for the write before"),
    Part.START_UP: ("#6b7686", "imports, set-up, restoring, and finding the place in the data"),
    Part.LOST: ("#d1382f", "work past the checkpoint that the run went on from"),
    Part.OTHER: ("#c9cfd9", "outside steps and jobs, such as the wait for the last write"),
}
_JOB_COLORS = ("#3a9e6e", "#d777b0", "#8db944", "#a9744f")
_MAX_ROWS = 200


def page(overviews: Sequence[Overview]) -> str:
    template = string.Template((resources.files(__package__) / "report.html").read_text(encoding="utf-8"))
    if len(overviews) == 1:
        title, sections = _text(Path(overviews[0].folder.location).resolve().name), _sections(overviews[0])
    else:
        title, sections = f"{len(overviews)} runs", _comparison(overviews)
    head = f"<section><h1>{title}</h1>{sections[0]}</section>"
    return template.substitute(title=title, sections="\n".join([head, *sections[1:]]), plotly=get_plotlyjs())


def _sections(overview: Overview) -> list[str]:
    resumed_at = sorted({each.first_step for each in overview.history.attempts if each.first_step})
    return [
        f"<dl>{''.join(_fact(name, text) for name, text in status.facts(overview).items())}</dl>",
        _wall_time(overview),
        _curves(overview, resumed_at),
        _crashes(overview),
        _attempts(overview),
        _ranks(overview),
        _records(overview),
        *(f"<p class=note>{_text(fault)}</p>" for fault in overview.history.faults),
    ]


def _comparison(overviews: Sequence[Overview]) -> list[str]:
    marks = [f'<i style="background:{plots.color_of_run(at)}"></i>{at + 1}. ' for at in range(len(overviews))]
    names = [mark + _text(name) for mark, name in zip(marks, comparison.names_of(overviews), strict=True)]
    colors = _colors(overviews)
    bars = "".join(
        f"<tr><td>{name}<td class=note>{_bar(each, colors)}"
        for name, each in zip(names, overviews, strict=True)
    )
    key = " ".join(
        f'<span><i style="background:{color}"></i>{_text(name)}</span>' for name, color in colors.items()
    )
    return [
        _grid(comparison.table(overviews), comparison.TEXT_COLUMNS, marks),
        _overlays(overviews, " ".join(f"<span>{name}</span>" for name in names)),
        f"<section><h2>Where the time went</h2><p class=key>{key}<table>{bars}</table></section>",
    ]


def _overlays(overviews: Sequence[Overview], key: str) -> str:
    foremost = comparison.metrics_of(overviews)
    curves = [read_curves(each.folder, foremost, plots.OVERLAID_RANGES)[0] for each in overviews]
    names = list(dict.fromkeys(itertools.chain(*curves)))[: plots.MAX_CURVES]
    figures = [_figure(name, plots.overlay([each.get(name) for each in curves], name), "") for name in names]
    figures.append(
        _figure("time per step", plots.overlay([each.lead.step_times for each in overviews], None), "")
    )
    return (
        f"<section id=curves><h2>Metrics and step time</h2><p class=key>{key}"
        f"<div class=plots>{''.join(figures)}</div><p class=note>A line is the mean over a range of steps. "
        "A cross marks a run's first NaN or infinity. Drag to zoom.</p></section>"
    )


def _figure(name: str, plot: str, note: str) -> str:
    return f"<figure><figcaption>{_text(name)}{note}</figcaption>{plot}</figure>"


def _fact(name: str, text: str) -> str:
    start = "<dd class=bad>" if name in ("disk", "diverged") else "<dd>"
    return f"<dt>{name}{start}{_text(text)}"


def _colors(overviews: Sequence[Overview]) -> dict[str, str]:
    """Of each part of the wall time."""
    jobs = itertools.cycle(_JOB_COLORS)
    names = dict.fromkeys(name for each in overviews for name, _, _ in each.parts())
    return {name: _PARTS[name][0] if name in _PARTS else next(jobs) for name in names}


def _bar(overview: Overview, colors: dict[str, str]) -> str:
    pieces = (
        f'<i style="flex:{share:.6f};background:{colors[name]}" title="{_text(name)}"></i>'
        for name, _, share in overview.parts()
    )
    return f"<div class=bar>{''.join(pieces)}</div>"


def _wall_time(overview: Overview) -> str:
    account, colors, rows = overview.account, _colors([overview]), []
    for name, secs, share in overview.parts():
        meaning = _PARTS[name][1] if name in _PARTS else "on the training thread, between steps"
        meaning += f": {status.losses_are(overview)}{account.lost_steps:,} steps" * (name == Part.LOST)
        rows.append(
            f'<tr data-secs="{secs!r}"><td><i style="background:{colors[name]}"></i>{_text(name)}'
            f"<td class=n>{format_secs(secs)}<td class=n>{share:.1%}<td class=note>{meaning}"
        )
    idle = f"and {format_secs(account.idle_secs)} between attempts" if account.idle_secs else ""
    return (
        f"<section id=wall-time><h2>Where the time went</h2>{_bar(overview, colors)}"
        f'<table><tbody>{"".join(rows)}<tfoot><tr data-secs="{account.secs!r}"><td>all attempts'
        f"<td class=n>{format_secs(account.secs)}<td class=n>100%<td class=note>{idle}</table></section>"
    )


def _curves(overview: Overview, resumed_at: Sequence[int]) -> str:
    def figure(name: str, binned: BinnedCurve, in_secs: bool = False) -> str:
        bad = binned.not_finite_at()
        note = f" <span class=bad>NaN or infinite, first at about step {bad[0]:,}</span>" if bad else ""
        return _figure(name, plots.curve(binned, resumed_at, None if in_secs else name), note)

    curves, left_out = read_curves(overview.folder, overview.newest.latest)
    figures = [figure("time per step", overview.lead.step_times, in_secs=True)]
    figures += [figure(name, binned) for name, binned in curves.items()]
    more = f" Another {left_out:,} metrics are in metrics.jsonl." if left_out else ""
    return (
        f"<section id=curves><h2>Step time and metrics</h2><div class=plots>{''.join(figures)}</div>"
        "<p class=note>A line is the mean over a range of steps, and its band runs from the least value to "
        f"the greatest. A dotted line marks a resume. Drag to zoom.{more}</p></section>"
    )


def _crashes(overview: Overview) -> str:
    if not overview.crashes:
        return ""
    return _table("What each crash cost", status.crash_table(overview.crashes), text_columns=2)


def _attempts(overview: Overview) -> str:
    rows = [["attempt", "started", "host", "ending", "from step", "to step", "lost steps", "wall time"]]
    for each, account in zip(overview.history.attempts, overview.accounts, strict=True):
        least = status.at_least(overview.was_cut_off(each))
        ending, last_step = str(each.ending or overview.state), f"{least}{each.now.step:,}"
        steps = ["-", "-"] if each.first_step is None else [f"{each.first_step:,}", last_step]
        about = str(each.number), status.format_time(each.started), each.host, ending
        rows.append([*about, *steps, f"{least}{account.lost_steps:,}", format_secs(account.secs)])
    return _table("Attempts", rows, text_columns=4)


def _ranks(overview: Overview) -> str:
    if overview.detailed.ranks == 1:
        return ""
    return _table("Time per step, by rank", status.rank_table(overview), text_columns=3)


def _records(overview: Overview) -> str:
    largest = sorted(overview.lead.rows, key=lambda row: -row.total_secs)[:_MAX_ROWS]
    rows = [["name", "device", "count", "total", "mean", "p50", "p99", "max"]]
    rows += [[row.name, row.device, f"{row.count:,}", *map(format_secs, row[5:])] for row in largest]
    return _table(status.records_title(overview), rows, text_columns=2)


def _table(title: str, rows: Sequence[Sequence[str]], text_columns: int) -> str:
    return f"<section><h2>{title}</h2>{_grid(rows, text_columns)}</section>"


def _grid(rows: Sequence[Sequence[str]], text_columns: int, marks: Iterable[str] = ()) -> str:
    """`marks` are markup, to go before the first cell of each row."""

    def line(tag: str, cells: Sequence[str], mark: str = "") -> str:
        starts = [f"<{tag}>"] * text_columns + [f"<{tag} class=n>"] * (len(cells) - text_columns)
        starts[0] += mark
        return "<tr>" + "".join(start + _text(cell) for start, cell in zip(starts, cells, strict=True))

    body = "".join(
        line("td", cells, mark) for cells, mark in itertools.zip_longest(rows[1:], marks, fillvalue="")
    )
    return f"<table><thead>{line('th', rows[0])}<tbody>{body}</table>"


def _text(text: str) -> str:
    return html.escape(printable(text))
