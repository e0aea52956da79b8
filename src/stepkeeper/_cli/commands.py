"""Arguments, output and exit statuses."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from stepkeeper import stats
from stepkeeper._base import printable, write_atomically
from stepkeeper._buckets import Location, is_url, location_of
from stepkeeper._history import Overview, RunFolder, RunFolderError, leave_request, run_folder_at
from stepkeeper.checkpoint import CheckpointError

from . import check, comparison, inspection, status, taking, trace, verdict

_POLL_SECS, _BUCKET_POLL_SECS = 0.2, 1.0

_PATH = click.Path(path_type=Path, readable=False)


def _location(context: click.Context, parameter: object, given: str) -> Location:
    """A path stays as it was typed, for the messages."""
    location = location_of(given)
    return location if is_url(location) else Path(given).expanduser()


_run = click.argument("run", callback=lambda *arguments: run_folder_at(_location(*arguments)))
_runs = click.argument(
    "runs",
    metavar="RUN...",
    nargs=-1,
    required=True,
    callback=lambda context, parameter, given: [
        run_folder_at(_location(context, parameter, each)) for each in given
    ],
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _choice(command: Callable[..., None]) -> Callable[..., None]:
    step = click.option(
        "--step", type=click.IntRange(min=0), help="That step's checkpoint. Default: the newest."
    )
    return click.option("--best", is_flag=True, help="The checkpoint that keep_best has chosen.")(
        step(command)
    )


def _check_program(context: click.Context, parameter: object, arguments: tuple[str, ...]) -> tuple[str, ...]:
    if arguments == ("-m",):
        raise click.UsageError("-m needs the name of a module")
    if arguments[0] != "-m" and not Path(arguments[0]).exists():
        advice = "give a script or -m MODULE, and then its arguments"
        raise click.UsageError(printable(f"there is no script {arguments[0]!r}; {advice}"))
    return arguments


_PASSES_OPTIONS_ON = {"ignore_unknown_options": True, "allow_interspersed_args": False}
_program = click.argument(
    "arguments",
    metavar="SCRIPT|-m MODULE [ARGS]...",
    nargs=-1,
    required=True,
    type=click.UNPROCESSED,
    callback=_check_program,
)


def _output(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def check(context: click.Context, parameter: object, path: Path) -> Path:
        if is_url(location_of(path)):
            raise click.BadParameter("give a file on this machine, not a URL")
        return path

    return click.option(
        "-o", "--output", type=_PATH, default=default, show_default=True, callback=check, help="Write here."
    )


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly for this one
        except (CheckpointError, ModuleNotFoundError, OSError, ValueError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stepkeeper")
def main() -> None:
    """Launch a program, prove that it resumes exactly, or look at a run in a folder or a bucket."""


@main.command("launch", context_settings=_PASSES_OPTIONS_ON)
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    help="How many restarts in a row may get no further than an earlier attempt.",
)
@_program
def launch_program(max_restarts: int, arguments: tuple[str, ...]) -> None:
    """Run a program as python would, and after a crash start it again from its newest snapshot.

    The status is the program's last. Under torchrun, restarts are left to torchrun.
    """
    if sys.platform != "linux":
        raise click.ClickException(
            "launch needs Linux. Under plain python, an error still costs only seconds"
        )
    from stepkeeper._cli.launch import Launcher, exit_with  # no other command needs it

    exit_with(Launcher(arguments, max_restarts).run())


@main.command("check", context_settings=_PASSES_OPTIONS_ON)
@click.option(
    "--steps", type=click.IntRange(min=2), default=12, show_default=True, help="How many to compare."
)
@_json
@_program
def check_program(steps: int, as_json: bool, arguments: tuple[str, ...]) -> None:
    """Run a program unbroken, and with stops, in scratch folders, and compare the bits.

    The status is 0 if it resumes exactly, 1 if not, 2 if it cannot be checked, and 3 if two unbroken runs
    differ already.
    """
    with tempfile.TemporaryDirectory(prefix="stepkeeper-check-") as scratch:
        program = check.python_program(arguments)
        try:
            found = check.Check(
                program, steps, Path(scratch), lambda line: click.echo(f"{line} ...", err=True)
            ).verdict()
        except check.UncheckableError as error:
            click.echo("\n".join(map(printable, f"Error: {error}".splitlines())), err=True)
            sys.exit(2)
    click.echo(json.dumps(msgspec.to_builtins(found), indent=2) if as_json else verdict.as_text(found))
    sys.exit(found.status)


@main.command("status")
@_runs
@_json
def show_status(runs: list[RunFolder], as_json: bool) -> None:
    """Whether RUN is alive, why it ended, and where its time went. Several runs are shown side by side."""
    with _overviews(runs) as overviews:
        if as_json:
            found = list(map(status.as_json, overviews))
            click.echo(json.dumps(found if len(runs) > 1 else found[0], indent=2))
        elif len(runs) > 1:
            click.echo(stats.format_table(comparison.table(overviews), comparison.TEXT_COLUMNS))
        else:
            click.echo(status.as_text(overviews[0]))


@main.command("report")
@_runs
@_output("report.html")
def write_report(runs: list[RunFolder], output: Path) -> None:
    """Write one page with the plots of RUN, which works offline. The curves of several runs are overlaid."""
    from stepkeeper._cli.report import page  # loads the plotting library

    with _overviews(runs) as overviews:
        write_atomically(output, page(overviews).encode())
        click.echo(printable(f"wrote {output}"))


@contextlib.contextmanager
def _overviews(runs: list[RunFolder]) -> Iterator[list[Overview]]:
    """What is no run, among all that `runs/*` matches, is named once the others have been shown."""
    overviews, faults = [], []
    for run in runs:
        try:
            overviews.append(Overview(run))
        except (OSError, RunFolderError) as error:
            faults.append(str(error))
    if overviews:
        yield overviews
    if faults:
        raise RunFolderError("; ".join(faults))


@main.command("export")
@click.argument("source", metavar="RUN|CHECKPOINT", callback=_location)
@_choice
@click.option(
    "--name", help="Which name of the state, or name.part. Default: model, or the only one with arrays."
)
@click.option("--rank", type=click.IntRange(min=0), help="Whose, if the ranks trained different models.")
@_output("model.safetensors")
def export_arrays(
    source: Location, best: bool, step: int | None, name: str | None, rank: int | None, output: Path
) -> None:
    """Write a model as one plain safetensors file, with whole arrays under the keys of its state_dict."""
    for line in taking.export_to(source, taking.Choice.of(best, step), name, rank, output):
        click.echo(printable(line))


@main.command("fork")
@click.argument("source", metavar="RUN", callback=_location)
@click.argument("new", callback=_location)
@_choice
def fork_run(source: Location, new: Location, best: bool, step: int | None) -> None:
    """Make NEW a run that goes on from a checkpoint of RUN, with the metrics up to there."""
    for line in taking.fork(source, taking.Choice.of(best, step), new):
        click.echo(printable(line))


@main.command("trace")
@click.argument("source", metavar="RUN|FILE", callback=_location)
@_output("trace.json")
@click.option("--attempt", type=int, help="Which attempt of RUN. Default: the newest that took a step.")
def write_trace(source: Location, output: Path, attempt: int | None) -> None:
    """Write a trace for Perfetto. FILE holds a StepStats or TensorFlow's RunMetadata."""
    if is_url(source) or source.is_dir():
        step_stats, slowest = trace.gather(Overview(run_folder_at(source)), attempt)
    else:
        step_stats, slowest = stats.load(source), None
    stats.save(step_stats, output)
    count = sum(len(device.node_stats) for device in step_stats.dev_stats)
    click.echo(printable(f"wrote {count:,} records to {output}"))
    if slowest and attempt is None:
        click.echo(printable(str(slowest)))


@main.command("inspect")
@click.argument("path", metavar="RUN|CHECKPOINT", callback=_location)
@click.option("--verify", is_flag=True, help="Check every checksum of every checkpoint there.")
@_json
def inspect_checkpoint(path: Location, verify: bool, as_json: bool) -> None:
    """The name, dtype and shape of each array in the newest checkpoint."""
    found = inspection.examine(path, verify)
    click.echo(json.dumps(found, indent=2) if as_json else inspection.as_text(found))
    if found["damaged"]:
        raise CheckpointError("; ".join(found["damaged"]))


@main.command("save")
@_run
@click.option("--wait", is_flag=True, help="Return once the checkpoint is durable.")
def ask_to_save(run: RunFolder, wait: bool) -> None:
    """Ask RUN to save a checkpoint and go on."""
    request, number = _ask(run, "save")
    if wait:
        overview = _wait(run, number, lambda: not run.is_waiting(request))
        if run.is_waiting(request) or overview.last.number != number:
            raise click.ClickException("the run ended before it saved")
        step = overview.trainer_step or overview.checkpoints[-1]
        has_state = overview.newest.has_state
        click.echo(
            f"step {step:,} is saved" if has_state else f"the state is empty: only the count {step:,} is kept"
        )


@main.command("stop")
@_run
@click.option("--wait", is_flag=True, help="Return once the run has ended.")
def ask_to_stop(run: RunFolder, wait: bool) -> None:
    """Ask RUN to save and exit with status 130."""
    _, number = _ask(run, "stop")
    if wait:
        attempts = _wait(run, number, lambda: False).history.attempts
        for attempt in (each for each in attempts if each.number == number):
            click.echo(printable(f"at step {attempt.now.step:,}, {attempt.ending}"))


def _ask(run: RunFolder, what: Literal["save", "stop"]) -> tuple[Path, int]:
    overview = Overview(run)
    last = overview.last
    if what == "stop" and overview.is_restarting:
        request = leave_request(overview.folder, what, last.token)
        click.echo(f"asked attempt {last.number + 1}, which is being started, to stop")
        return request, last.number + 1
    if last.ending:
        raise click.ClickException(printable(f"{run.location!r} is not running ({last.ending})"))
    request = leave_request(overview.folder, what, last.token)
    click.echo(printable(f"asked attempt {last.number}, pid {last.pid} on {last.host}, to {what}"))
    _require_a_sign_of_life(overview)
    return request, last.number


def _wait(run: RunFolder, number: int, is_done: Callable[[], bool]) -> Overview:
    """Until `is_done`, or until attempt `number` is over."""
    while True:
        done, overview = is_done(), Overview(run)
        # After its ending it still writes its records, and a restart would find the folder taken.
        is_over = overview.last.ending and not overview.storage.is_locked()
        is_to_come = overview.last.number < number and overview.is_restarting
        if not is_to_come and (done or overview.last.number != number or is_over):
            return overview
        _require_a_sign_of_life(overview)
        time.sleep(_BUCKET_POLL_SECS if run.is_remote else _POLL_SECS)


def _require_a_sign_of_life(overview: Overview) -> None:
    if overview.state == "silent":
        silence = f"the run has been silent for {overview.silent_secs:,.0f} s"
        raise click.ClickException(f"{silence}; the request stands all the same")
