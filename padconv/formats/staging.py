"""Write files so that the target path holds either what it held before or the whole new file."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from padconv.schemas.errors import InvalidInputError
from padconv.schemas.model import Model


def check_writable(target: Path, *inputs: Path) -> None:
    if os.path.isdir(target):
        raise InvalidInputError(f"{target}: the output is a folder; name a file")
    if os.path.exists(target):
        if any(source.exists() and target.samefile(source) for source in inputs):
            raise InvalidInputError(f"{target}: the output is the input itself; choose another path")
        if not target.is_file():
            raise InvalidInputError(f"{target}: the output is not a regular file; choose another path")
        if not os.access(target, os.W_OK):
            raise InvalidInputError(f"{target}: the output is read-only; choose another path")
    if not os.path.isdir(target.parent):
        raise InvalidInputError(f"{target}: the folder {target.parent} does not exist; create it or choose another")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "free some space or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "choose"
        raise InvalidInputError(f"{target}: cannot write ({error.strerror or error}); {cure} another path") from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to write to instead. If the context ends well, it and any file beside it move into place."""
    final = Path(os.path.realpath(target))
    folder = final.with_name(f".padconv-{os.urandom(6).hex()}")  # named first, so that Ctrl-C cannot orphan it
    try:
        with writing(target):
            folder.mkdir()  # with the usual rights: on Windows, a file keeps those of the folder that it was made in
            if final.exists():  # and an earlier output's, so that a private model is never readable by others
                (folder / final.name).touch(stat.S_IMODE(final.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        yield folder / final.name
        with writing(target):
            _publish(folder / final.name, final)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(draft: Path, final: Path) -> None:
    """The draft moves last, because it names the files beside it."""
    companions = {path: final.with_name(path.name) for path in draft.parent.iterdir() if path != draft}
    for path in [*companions, draft]:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # there is no earlier output, or the file system has no modes
            shutil.copymode(final, path)
    added = [place for place in companions.values() if not place.exists()]
    try:
        for path, place in companions.items():
            path.replace(place)
        draft.replace(final)
    finally:
        if draft.exists():
            for place in added:
                place.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft, writing(target):
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_model(model: Model, path: Path) -> None:
    if model.format == "tflite":
        from padconv.formats.tflite.write import write_tflite

        with path.open("wb") as file:
            write_tflite(model, file)
    else:
        from padconv.formats.onnx.write import write_onnx

        write_onnx(model, path)
