"""Write files so that the target path holds either what it held before or the whole new file."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from padconv.schemas.errors import InvalidInputError
from padconv.schemas.model import Model


def check_writable(target: Path, *inputs: Path) -> None:
    if os.path.isdir(target):
        raise InvalidInputError(f"{target}: the output is a folder; name a file")
    if os.path.exists(target) and any(source.exists() and target.samefile(source) for source in inputs):
        raise InvalidInputError(f"{target}: the output is the input itself; choose another path")
    if os.path.exists(target) and not target.is_file():
        raise InvalidInputError(f"{target}: the output is not a regular file; choose another path")
    if not os.path.isdir(target.parent):
        raise InvalidInputError(f"{target}: the folder {target.parent} does not exist; create it or choose another")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        raise InvalidInputError(f"{target}: cannot write ({cause}); free some space or choose another path") from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to write to instead. If the context ends well, it and any file beside it move into place."""
    final = Path(os.path.realpath(target))
    with writing(target):
        folder = Path(tempfile.mkdtemp(prefix=".padconv-", dir=final.parent))
    try:
        draft = folder / final.name
        yield draft
        with writing(target):
            for path in sorted(folder.iterdir(), key=lambda p: p == draft):  # the model last: it names the others
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
                path.replace(final.parent / path.name)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft, writing(target):
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_model(model: Model, path: Path) -> None:
    if model.format == "tflite":
        from padconv.formats.tflite_write import write_tflite

        with path.open("wb") as file:
            write_tflite(model, file)
    else:
        from padconv.formats.onnx_write import write_onnx

        write_onnx(model, path)
