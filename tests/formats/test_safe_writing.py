"""The output path holds the earlier file or the whole new one, whatever happens."""

import errno
import os
import signal
from pathlib import Path

import pytest
from support.files import (
    COMMANDS,
    OTHER,
    assert_product,
    assert_refused,
    command,
    contents,
    posix_only,
    product,
    python,
)

from padconv.formats.onnx import write as onnx_write
from padconv.formats.tflite import write as tflite_write

both = pytest.mark.parametrize("kind", ["onnx", "tflite"])


@pytest.fixture
def source(tmp_path, kind):
    return product(tmp_path / f"m.{kind}")


@pytest.fixture
def earlier(tmp_path, kind):
    (path := tmp_path / f"out.{OTHER[kind]}").write_bytes(b"earlier")
    return path


@both
def test_the_output_may_not_be_the_input_under_any_name(tmp_path, source):
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for output in (source, tmp_path / ".." / tmp_path.name / source.name, tmp_path / "soft", tmp_path / "hard"):
        assert_refused(source, 2, "the input itself", "another path", flags=["-o", output, "--force"])


@both
def test_a_default_output_may_not_be_the_input(tmp_path, kind):
    misnamed = product(tmp_path / f"m.{OTHER[kind]}", kind)
    assert_refused(misnamed, 2, "the input itself", kind=kind, flags=["--force"])


@posix_only
@both
@pytest.mark.parametrize(
    ("output", "phrases"),
    [
        (".", ["is a folder", "name a file"]),
        ("absent/out", ["does not exist", "create it"]),
        ("pipe", ["not a regular file", "another path"]),
        ("x" * 300, ["cannot write", "); choose another path"]),
    ],
)
def test_an_output_that_cannot_be_written(tmp_path, source, output, phrases):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(source, 2, *phrases, flags=["-o", tmp_path / output])


@both
def test_a_read_only_output_is_kept(source, earlier, monkeypatch):
    access = os.access  # root may write anything, so the file's mode would not do
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != earlier and access(path, mode))
    assert_refused(source, 2, "read-only", flags=["-o", earlier])


@posix_only
@both
def test_an_output_keeps_its_mode_and_its_link(tmp_path, kind, source, earlier):
    earlier.chmod(0o600)
    (link := tmp_path / "link").symlink_to(earlier)
    assert command(kind, source, "-o", link) == (0, "")
    assert link.is_symlink() and earlier.stat().st_mode & 0o777 == 0o600
    assert_product(earlier)


@both
@pytest.mark.parametrize("step", ["mkdir", "write_array", "fsync", "replace"])
@pytest.mark.parametrize("large", [False, True])
def test_a_full_disk_at_any_step(source, earlier, monkeypatch, step, large):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for holder in [holder for holder in (os, onnx_write, tflite_write) if hasattr(holder, step)]:
        monkeypatch.setattr(holder, step, full)
    if large:
        monkeypatch.setattr(onnx_write, "PROTOBUF_BYTES", 0)
    assert_refused(source, 2, earlier.name, "No space left", "free some space", flags=["-o", earlier])


@pytest.mark.parametrize("kind", ["tflite"])
def test_ctrl_c_between_the_data_file_and_the_model(tmp_path, source, earlier, monkeypatch):
    replace, before = os.replace, contents(tmp_path)

    def interrupted(draft, final):
        if Path(final) == earlier:
            assert len(list(tmp_path.glob("*.data"))) == 1
            raise KeyboardInterrupt
        replace(draft, final)

    monkeypatch.setattr(onnx_write, "PROTOBUF_BYTES", 0)
    monkeypatch.setattr(os, "replace", interrupted)
    assert command("tflite", source, "-o", earlier)[0] == 130
    assert contents(tmp_path) == before


# The command, with something that befalls it once half of the weights are written. It prints any child that is left.
BEFALLEN = """import atexit, os, resource, signal, sys
from padconv.cli.main import main
from padconv.formats import weights
from padconv.formats.onnx import write as onnx_write
from padconv.formats.tflite import write as tflite_write

def write_array(file, array):
    weights.write_array(file, array[: len(array) // 2])
    file.flush()
    {}
    weights.write_array(file, array[len(array) // 2 :])

@atexit.register
def report_children():
    try:
        print(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        pass

onnx_write.write_array = tflite_write.write_array = write_array
main()"""


@posix_only
@pytest.mark.parametrize(
    ("kind", "event", "code", "message"),
    [
        ("onnx", "signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", 130, "interrupted"),
        ("tflite", "signal.raise_signal(signal.SIGTERM)", 130, "interrupted"),
        ("onnx", "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))", 2, "cannot write"),
    ],
)
def test_an_interrupt_or_a_failed_write_leaves_no_file_or_child(tmp_path, kind, source, earlier, event, code, message):
    before = contents(tmp_path)
    result = python("-c", BEFALLEN.format(event), COMMANDS[kind], source, "-o", earlier, TMPDIR=str(tmp_path))
    assert (result.returncode, result.stdout) == (code, "")
    assert message in result.stderr and len(result.stderr.strip().splitlines()) == 1
    assert contents(tmp_path) == before


@posix_only
@both
def test_a_kill_leaves_the_earlier_output(kind, source, earlier):
    script = BEFALLEN.format("signal.raise_signal(signal.SIGKILL)")
    assert python("-c", script, COMMANDS[kind], source, "-o", earlier, "--no-verify").returncode == -signal.SIGKILL
    assert earlier.read_bytes() == b"earlier"
    assert command(kind, source, "-o", earlier) == (0, "")
    assert_product(earlier)
