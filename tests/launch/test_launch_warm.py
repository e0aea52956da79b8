"""A restart finds the libraries imported, wherever that is the same as importing them."""

import signal

import pytest

# It tells whether the library was there already. The first attempt dies once the template has caught up.
DIES_ONCE = """
    import random
    sys.path.insert(0, os.path.abspath("site-packages"))
    {above}
    was_imported = "library" in sys.modules
    import library
    import helper
    from stepkeeper import Run

    with Run("run", {{"x": 0}}, progress=False) as run:
        print(was_imported, library.seen, helper.text, os.environ.get("OF_LIBRARY"), flush=True)
        if not os.path.exists("died-{deaths}"):
            {before_death}
            open(f"died-{{sum(name[:4] == 'died' for name in os.listdir()) + 1}}", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
"""
LIBRARY = """
import os, random
seen = os.environ.get("THREADS")
os.environ["OF_LIBRARY"] = "set"
print("banner", flush=True)
"""


def attempts(launches, above="", before_death="", library="", deaths=1):
    """The line of each attempt, and what the launcher said."""
    launches.write("site-packages/library.py", LIBRARY + library)
    launches.write("helper.py", "text = 'first'\nopen('helper-ran', 'a').write('x')")
    result = launches.run(DIES_ONCE.format(above=above, before_death=before_death, deaths=deaths))
    assert result.returncode == 0, result.stderr
    assert (launches.folder / "helper-ran").stat().st_size == launches.starts
    lines = [line for line in result.stdout.splitlines() if line != "banner"]
    assert result.stdout.count("banner") == sum(line.startswith("False") for line in lines)
    return lines, result.stderr


def test_a_library_is_imported_ahead_under_the_variables_that_the_program_set_before_it(launches):
    lines, _ = attempts(launches, above="os.environ['THREADS'] = os.environ.get('THREADS', '') + '3'")
    assert lines == ["False 3 first set", "True 3 first set"]


@pytest.mark.parametrize("value", ["str(attempt > 1)", "'True' if attempt > 1 else None"])
def test_an_attempt_that_sets_them_otherwise_is_started_cold(launches, value):
    above = f"if value := {value}: os.environ['THREADS'] = value"
    lines, said = attempts(launches, above=above, deaths=2)
    assert lines[1:] == ["False True first set"] * 2
    assert said.count("this is a cold start, since the program has given THREADS another value") == 1


@pytest.mark.parametrize("file", ["helper.py", "train.py", "site-packages/library.py"])
def test_edited_code_gets_a_cold_start_and_the_restart_after_it_is_warm(launches, file):
    # The template is one import behind, and must have read the file before the edit.
    wait = "any(time.sleep(0.01) for _ in iter(lambda: os.path.getsize('imported') < 2, False))"
    edit = f"if attempt == 1: {wait}; time.sleep(0.5); open({file!r}, 'a').write('\\ntext = \"edited\"')"
    lines, said = attempts(launches, before_death=edit, library="open('imported', 'a').write('x')", deaths=2)
    text = "edited" if file == "helper.py" else "first"
    assert lines[1:] == [f"False None {text} set", f"True None {text} set"]
    assert f"{file} has changed" in said


@pytest.mark.parametrize(
    ("above", "library", "why"),
    [
        (
            "",
            "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
            "thread",
        ),
        ("", "import _thread, time; _thread.start_new_thread(time.sleep, (600,))", "starts a thread"),
        ("", "handle = open(__file__)", "opens a file"),
        ("", "random.seed(0)", "random stream that is seeded"),
        ("random.seed(0)", "random.random()", "random stream that is seeded"),
        ("import numpy; numpy.random.seed(0)", "import numpy; numpy.random.rand()", "stream that is seeded"),
    ],
)
def test_a_library_that_a_fork_would_not_stand_in_for_is_imported_anew(launches, above, library, why):
    lines, said = attempts(launches, above=above, library=library)
    assert lines == ["False None first set"] * 2
    assert "library is imported anew" in said
    assert why in said


def test_a_draw_from_a_stream_that_nobody_has_seeded_is_harmless(launches):
    assert attempts(launches, library="random.random()")[0][1].startswith("True")


def test_an_installed_module_that_trains_when_it_is_imported_is_never_imported_ahead(launches):
    launches.write(
        "site-packages/trainer.py",
        """
        import os
        from stepkeeper import Run

        with Run("run", {"x": 0}) as run:
            print("training", flush=True)
            open("trained", "a").write("x")
        """,
    )
    source = """
        sys.path.insert(0, os.path.abspath("site-packages"))
        import trainer, csv, tqdm
        attempt == 1 and os.kill(os.getpid(), signal.SIGKILL)
    """
    assert (launches.run(source).returncode, (launches.folder / "trained").stat().st_size) == (0, 2)


@pytest.mark.parametrize(("installer", "is_ahead"), [("pip", False), ("conda", True)])
def test_what_the_user_has_installed_from_a_folder_is_their_own_code(launches, installer, is_ahead):
    about = {"direct_url.json": '{"dir_info": {}, "url": "file:///app"}', "RECORD": "library.py,,"}
    for name, text in (about | {"INSTALLER": installer}).items():
        launches.write(f"site-packages/library-1.0.dist-info/{name}", text)
    assert attempts(launches)[0][1] == f"{is_ahead} None first set"


def test_an_inherited_variable_that_is_set_otherwise_later_gets_a_cold_start_too(launches):
    launches.environment["THREADS"] = "1"
    lines, _ = attempts(launches, above="os.environ['THREADS'] = '1' if attempt == 1 else '2'")
    assert lines == ["False 1 first set", "False 2 first set"]


def test_a_folder_that_a_library_puts_first_on_the_path_stays_first(launches):
    launches.write("bundled/helper.py", "text = 'bundled'\nopen('helper-ran', 'a').write('x')")
    lines, _ = attempts(launches, library="import sys; sys.path.insert(0, os.path.abspath('bundled'))")
    assert lines[1] == "True None bundled set"


def test_a_signal_ends_a_launcher_that_waits_for_an_import(launches):
    launches.write(
        "site-packages/library.py",
        LIBRARY + "import __main__, time\nhasattr(__main__, 'attempt') or time.sleep(600)",
    )
    launches.write("helper.py", "text = ''")
    launcher = launches.start(DIES_ONCE.format(above="", before_death="", deaths=1))
    while "starting it again" not in launcher.stderr.readline():
        assert launcher.poll() is None
    launcher.terminate()
    assert launches.finish(launcher).returncode == -signal.SIGTERM


def test_torch_with_threads_and_spawned_workers_ends_on_the_same_bits(launches):
    pytest.importorskip("torch")
    source = """
        os.environ["OMP_NUM_THREADS"] = "2"
        was_imported = "torch._dynamo" in sys.modules
        import torch
        from crash_support import await_background, snapshot_after_step
        from stepkeeper import Run

        def train(folder, dies_at=None, workers=0):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Dropout())
            optimizer = torch.optim.Adam(model.parameters())
            options = {"multiprocessing_context": "spawn", "num_workers": 1} if workers else {}
            loader = torch.utils.data.DataLoader(torch.randn(2000, 300), 200, shuffle=True, **options)
            with Run(folder, {"model": model, "optimizer": optimizer}, progress=False) as run:
                for batch in run.batches(loader):
                    model(batch).square().mean().backward()
                    optimizer.step(), optimizer.zero_grad()
                    snapshot_after_step(run)
                    if run.step == dies_at:
                        os.kill(os.getpid(), signal.SIGKILL)
            return model[0].weight

        if __name__ == "__main__":
            if attempt == 1:
                train("run", dies_at=5)
            is_same = torch.equal(train("run", workers=1), train("unbroken"))
            print(was_imported, torch.get_num_threads(), is_same)
    """
    result = launches.run(source)
    assert result.stdout == "True 2 True\n", result.stderr
    assert "at step 5\n" in result.stderr
