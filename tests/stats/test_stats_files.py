import json
import os
import re
import stat
import textwrap
from pathlib import Path

import pytest
from google.protobuf import text_format

from stepkeeper._base._files import write_atomically
from stepkeeper.stats import StepStats, StepStatsCollector, load, save

DATA = Path(__file__).parents[1] / "data/tensorflow"
BINARY = (DATA / "step_stats.binpb").read_bytes()
TEXT = (DATA / "step_stats.pbtxt").read_text()
EXPECTED = StepStats.FromString(BINARY)


@pytest.fixture
def load_bytes(tmp_path):
    def load_bytes(data):
        (tmp_path / "given.file").write_bytes(data)
        return load(tmp_path / "given.file")

    return load_bytes


@pytest.mark.parametrize("name", ["step_stats.binpb", "step_stats.pbtxt", "run_metadata.binpb"])
def test_tensorflows_files_load_whole(name):
    loaded = load(DATA / name)
    loaded.DiscardUnknownFields()
    assert text_format.MessageToString(loaded) == TEXT
    assert loaded.SerializeToString() == BINARY


@pytest.mark.parametrize(
    "text",
    [
        f"step_stats {{\n{textwrap.indent(TEXT, '  ')}}}\ncost_graph {{ node {{ name: 'x' }} }}\n",
        f"\n# a comment\n\n{TEXT}",
        " ".join(TEXT.split()),
    ],
    ids=["RunMetadata", "comment", "one line"],
)
def test_other_text_forms_load(text, load_bytes):
    assert load_bytes(text.encode()) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_saved_on_windows_reads_like_clean_text(encoding, load_bytes):
    text = TEXT.replace("_SOURCE", "données")
    assert load_bytes(text.replace("\n", "\r\n").encode(encoding)) == text_format.Parse(text, StepStats())


@pytest.mark.parametrize("name", ["step_stats.binpb", "run_metadata.binpb", "step_stats.pbtxt"])
def test_a_truncated_file_gets_an_error_that_names_it(name, load_bytes):
    data = (DATA / name).read_bytes().strip() if name.endswith("txt") else (DATA / name).read_bytes()
    for size in [*range(12), *range(12, len(data), len(data) // 40), len(data) - 1]:
        with pytest.raises(ValueError, match=r"given\.file.*not a whole"):
            load_bytes(data[:size])


FOREIGN = {
    "descriptors": (DATA / "schema.binpb").read_bytes(),
    "signature": (DATA / "signature_def.binpb").read_bytes(),
    "signature of inputs only": b"\n\x0e\n\x01x\x12\t\n\x03x:0\x10\x01\x1a\x00",
    "RunMetadata without tracing": b"\n\x00",
    "trace": b'{"traceEvents": []}',
    "heading": b"# Notes\n",
    "blank lines": b"#" + b"\n" * 200_000,
    "zeros": bytes(4096),
    "misspelt": TEXT.replace("node_name", "node_nam").encode(),
    "not unicode": TEXT.replace("_SOURCE", "é").encode("cp1252"),
    "deep": b"step_stats {} " + b"a {" * 5000,
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_gets_an_error_that_names_it(kind, load_bytes):
    with pytest.raises(ValueError, match=r"given\.file.*not a whole"):
        load_bytes(FOREIGN[kind])


def test_a_path_that_is_no_file_gets_an_error_that_names_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match=re.escape(str(path))):
            load(path)


def test_a_field_from_a_later_tensorflow_is_kept(load_bytes):
    later = StepStats.FromString(BINARY)
    later.dev_stats[0].node_stats[0].MergeFromString(b"\xf0\x01\x07")
    assert load_bytes(later.SerializeToString()).SerializeToString() == later.SerializeToString()


@pytest.mark.parametrize("name", ["x.binpb", "x.PBTXT"])
def test_what_is_saved_loads_again(name, tmp_path):
    # A binary file starts with its first device's length, which may read as a space or a "#".
    lengths = [StepStats(dev_stats=[{"device": "/" * size}]) for size in (7, 8, 30, 33, 35, 98)]
    for message in [EXPECTED, StepStats(), StepStats(dev_stats=[{"device": "a\tb"}]), *lengths]:
        save(message, tmp_path / name)
        assert load(tmp_path / name) == message
    assert os.listdir(tmp_path) == [name]


def test_save_names_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match=r"suffix.*x\.txt"):
        save(EXPECTED, tmp_path / "x.txt")
    with pytest.raises(TypeError, match=r"collector\.step_stats\(\)"):
        save(StepStatsCollector(), tmp_path / "x.binpb")
    (tmp_path / "file").touch()
    for folder in ("absent", "file"):
        with pytest.raises(OSError, match=rf"{folder}/x\.binpb"):
            save(EXPECTED, tmp_path / folder / "x.binpb")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    save(EXPECTED, tmp_path / "x.binpb")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*x\.binpb"):
        save(StepStats(), tmp_path / "x.binpb")
    assert (os.listdir(tmp_path), load(tmp_path / "x.binpb")) == (["x.binpb"], EXPECTED)


def test_writing_keeps_a_link_a_mode_and_a_pipe(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.touch(0o600)
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"new", 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new"


def test_damaged_files_load_or_get_a_clear_error_in_bounded_time_and_memory(run_program):
    program = """
        import json, resource, sys
        from pathlib import Path
        from hypothesis import given, settings, strategies as st
        from stepkeeper import stats

        samples = [path.read_bytes() for path in sorted(Path(sys.argv[1]).glob("*.*pb*"))]
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        junk = st.binary(max_size=8) | st.sampled_from([b"-", b"9" * 30, b"\\xff" * 9, b"{", b'"', b"\\\\U"])
        edits = st.lists(st.tuples(st.integers(0, 30_000), st.integers(0, 3), junk), min_size=1, max_size=3)

        @settings(max_examples=400, derandomize=True, deadline=None, database=None)
        @given(st.integers(0, len(samples) - 1), edits)
        def fuzz(sample, edits):
            data = bytearray(samples[sample])
            for at, removed, added in edits:
                at %= len(data)
                data[at : at + removed] = added
            Path("damaged").write_bytes(data)
            try:
                loaded = stats.load("damaged")
            except ValueError as error:
                assert str(error).startswith("'damaged' is not") and str(error).isprintable()
                print("refused")
            else:
                stats.save(loaded, "trace.json")
                json.loads(Path("trace.json").read_bytes())
                print("loaded")

        fuzz()
    """
    result = run_program(program, DATA, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {"loaded", "refused"}


def test_tensorflows_timeline_reads_our_file_and_we_save_its_message(tmp_path):
    timeline = pytest.importorskip("tensorflow.python.client.timeline")
    from tensorflow.core.framework import step_stats_pb2

    stats = StepStatsCollector(capacity=1)
    for name, start in [("train (fast)", 1000), ("train (fast)", 9000), ("two\nlines", 20_000)]:
        stats.series(name).record(start, start + 5000)
    save(stats.step_stats(), tmp_path / "ours.binpb")
    theirs = step_stats_pb2.StepStats.FromString((tmp_path / "ours.binpb").read_bytes())
    save(theirs, tmp_path / "theirs.pbtxt")
    save(theirs, tmp_path / "theirs.json")
    assert load(tmp_path / "theirs.pbtxt") == stats.step_stats()
    events = json.loads(timeline.Timeline(theirs).generate_chrome_trace_format())["traceEvents"]
    slices = [(event["name"], event["dur"]) for event in events if event["ph"] == "X"]
    assert slices == [("train (fast)", 5), ("two\\nlines", 5)]
