import contextlib
import html
import json
import math
import re
import shutil
import subprocess
import time

import pytest
from cli_support import command, status_of

from stepkeeper import Run
from stepkeeper._cli import plots
from stepkeeper._history import RunFolder

MARKUP = "</script><img src=x id=injected>$title"

PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
document.body.dataset.found = JSON.stringify({
  errors,
  injected: all("#injected").length,
  loaded: performance.getEntriesByType("resource").length + all("[src], [href^=http]").length,
  facts: Object.fromEntries(all("dt").map(each => [each.innerText, each.nextSibling.innerText])),
  parts: all("#wall-time tr").map(row => [row.cells[0].innerText, Number(row.dataset.secs)]),
  plots: Object.fromEntries(all("figure").map(figure => {
    const plot = figure.querySelector(".js-plotly-plot");
    return [figure.firstChild.innerText, {
      drawn: plot.querySelectorAll("path.js-line").length,
      top: Math.max(...plot.data.flatMap(line => line.y)),
      axis: plot.layout.yaxis.type,
      fits: plot.querySelector("svg").getBoundingClientRect().width <= figure.clientWidth + 1,
    }];
  })),
});
</script>"""


def in_a_browser(page):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    listen = "<script>const errors = []; onerror = text => errors.push(text);"
    listen += "onsecuritypolicyviolation = event => errors.push(event.blockedURI)</script>"
    page.write_text(page.read_text().replace("<style>", listen + "<style>", 1) + PROBE)
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --window-size=1200,900"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    arguments = [*options.split(), offline, f"--user-data-dir={page.parent}/profile", "--dump-dom"]
    dom = subprocess.run(
        [browser, *arguments, page.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    return json.loads(html.unescape(re.search(r'<body data-found="([^"]*)"', dom)[1]))


def test_the_page_draws_offline_shows_spikes_adds_up_and_keeps_names_as_text(tmp_path):
    folder = tmp_path / "<i id=injected>"
    for crash_at in (7000, None):
        with contextlib.suppress(RuntimeError), Run(folder, save_every_steps=5000) as run:
            run.every(lambda step: None, steps=3000, name=MARKUP)
            for step in run.steps(10_000):
                run.log(loss=99 if step == 4321 else 1, **{MARKUP: math.nan if step == 0 else 2})
                time.sleep(0.2) if step == 1234 else None
                if step == crash_at:
                    raise RuntimeError(MARKUP)
    assert command("report", folder, "-o", tmp_path / "report.html").exit_code == 0
    assert (tmp_path / "report.html").stat().st_size < 6e6
    found, status = in_a_browser(tmp_path / "report.html"), status_of(folder)

    assert (found["errors"], found["injected"], found["loaded"]) == ([], 0, 0)
    plots = found["plots"]
    assert list(plots) == ["time per step", "loss", f"{MARKUP} NaN or infinite, first at about step 0"]
    assert all(plot["drawn"] and plot["fits"] for plot in plots.values())
    assert plots["loss"]["top"] == 99
    assert plots["time per step"]["top"] >= 0.2
    *parts, (_, whole) = found["parts"]
    assert (
        sum(secs for _, secs in parts)
        == pytest.approx(whole)
        == sum(a["wall_secs"] for a in status["attempts"])
    )
    assert {"training", "start-up", "lost steps", "checkpoint stalls", f"job {MARKUP}"} <= dict(parts).keys()
    largest = max((part for part in parts if part[0] != "training"), key=lambda part: part[1])
    assert found["facts"]["most time lost to"].startswith(largest[0])


def test_several_runs_are_overlaid_and_a_loss_that_spans_orders_of_magnitude_gets_a_log_axis(tmp_path):
    folders = [tmp_path / "a", tmp_path / "<i id=injected>", tmp_path / "diverged"]
    for number, folder in enumerate(folders):
        with Run(folder) as run:
            for step in run.steps(100):
                loss = math.nan if number == 2 and step > 50 else 0.9**step
                run.log(loss=loss, val_loss=2 - step / 100, **{MARKUP: step + 1} if number else {})
    assert command("report", *folders, "-o", tmp_path / "report.html").exit_code == 0
    found = in_a_browser(tmp_path / "report.html")
    assert (found["errors"], found["injected"], found["loaded"]) == ([], 0, 0)
    shown = {name: (plot["drawn"], plot["axis"]) for name, plot in found["plots"].items()}
    assert shown.pop("time per step")[0] == 3
    assert shown == {"loss": (3, "log"), "val_loss": (3, "linear"), MARKUP: (2, "linear")}


def test_status_shows_several_runs_side_by_side_and_names_what_is_none(tmp_path):
    for name, total in ("a", 3), ("b", 5):
        with Run(tmp_path / name) as run:
            for step in run.steps(total):
                run.log(loss=step / 2, **{f"only_{name}": 7})
    result = command("status", tmp_path / "a", tmp_path / "missing", tmp_path / "b")
    head, *rows = (line.split() for line in result.stdout.splitlines())
    assert head[-3:] == ["loss", "only_a", "only_b"]
    assert [row[:4] + row[-3:] for row in rows] == [
        ["a", "finished", "3/3", "3", "1", "7", "-"],
        ["b", "finished", "5/5", "5", "2", "-", "7"],
    ]
    assert (result.exit_code, "missing' does not exist" in result.stderr) == (1, True)
    listed = json.loads(command("status", tmp_path / "a", tmp_path / "b", "--json").stdout)
    assert [(each["run"], each["step"]) for each in listed] == [
        (str(tmp_path / "a"), 3),
        (str(tmp_path / "b"), 5),
    ]


def test_a_run_that_never_took_a_step_has_a_report(tmp_path):
    with Run(tmp_path):
        pass
    assert command("report", tmp_path, "-o", tmp_path / "report.html").exit_code == 0
    assert "start-up" in (tmp_path / "report.html").read_text()


def test_torn_lines_are_skipped_and_the_number_of_plots_is_bounded(tmp_path):
    many = json.dumps({"step": 2} | {f"m{index}": index for index in range(100)})
    (tmp_path / "metrics.jsonl").write_text(
        f'{{"step": 0, "wall_time": 1, "m0": 5}}\n\0\0\n{many}\n{{"step": 3, "m0": 9'
    )
    found, left_out = plots.read_curves(RunFolder(tmp_path))
    assert (len(found), left_out) == (plots.MAX_CURVES, 100 - plots.MAX_CURVES)
    assert found["m0"].points()[:2].tolist() == [[0, 2], [5, 0]]
