import json
import time

import psutil
from click.testing import CliRunner

from stepkeeper._cli.commands import main


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def status_of(folder):
    result = command("status", folder, "--json")
    assert result.exit_code == 0, result.output
    return strict_json(result.stdout)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def rows_of(folder):
    """The lines of metrics.jsonl, without their times."""
    rows = [strict_json(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert all(row.pop("wall_time") > 1e9 for row in rows)
    return rows


def until(condition):
    """For what another process or thread shows only in a file. The test's timeout bounds it."""
    while not (value := condition()):
        time.sleep(0.02)
    return value


def until_frozen(process):
    """SIGSTOP reaches each thread by itself."""
    threads = psutil.Process(process.pid).threads
    until(lambda: all(psutil.Process(each.id).status() == psutil.STATUS_STOPPED for each in threads()))


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
