"""Which files are models, and where their conversions go."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from padconv.formats.containers.source import Source
from padconv.formats.staging import check_writable, writing
from padconv.schemas.errors import InvalidInputError
from padconv.schemas.model import Format, other

_NAMES = {"tflite": "a TFLite", "onnx": "an ONNX"}
_PACKED = (".gz", ".gzip", ".zip", ".task")
_SUFFIXES = {"tflite": (".tflite", ".lite"), "onnx": (".onnx",)}
_ANY_SUFFIX = (*_SUFFIXES["tflite"], *_SUFFIXES["onnx"])


def is_named_as_model(path: Path, kind: Format | None = None) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES[kind] if kind else _ANY_SUFFIX)


def model_files(folder: Path, kind: Format) -> list[Path]:
    """The files in a folder, and below it, that are named as models of this format. Hidden ones are left out."""
    found = []
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(root, name) for name in sorted(names) if not name.startswith(".")]
    return [path for path in found if is_named_as_model(path, kind)]


def renamed(path: Path, kind: Format) -> Path:
    """The path with this format's suffix. Any other suffix is part of the name, as in `mobilenet_1.0_224`."""
    for known in (_PACKED, _ANY_SUFFIX):
        path = path.with_suffix("") if path.suffix.lower() in known else path
    return path.with_name(f"{path.name}.{kind}")


def with_signature(output: Path, key: str) -> Path:
    """`model.onnx` becomes `model.KEY.onnx`. A key comes from a file, so it keeps only what any file name may hold."""
    return output.with_name(f"{output.stem}.{re.sub(r'[^A-Za-z0-9_-]', '_', key)[:64]}{output.suffix}")


def check_format(source: Source, expected: Format) -> None:
    if source.format != expected:
        command = f"{source.format}2{expected}"
        raise InvalidInputError(f"{source.label}: this is {_NAMES[source.format]} model; use 'padconv {command}'")


def default_output(model: Path, source: Source) -> Path:
    """Beside the file that the user named, and called after its member if it is a bundle."""
    member = source.label.removeprefix(str(model))
    return renamed(model.with_name(Path(member[1:]).name) if member else model, other(source.format))


def check_output(output: Path, model: Path, replace: bool) -> None:
    check_writable(output, model)
    if not replace and os.path.lexists(output):
        raise InvalidInputError(f"{output} exists; pass --force to replace it, or -o to name another file")


def check_distinct(outputs: Sequence[Path], model: Path) -> None:
    """Windows and macOS take names that differ only in case for one file."""
    if len({str(output).casefold() for output in outputs}) < len(outputs):
        raise InvalidInputError(f"{model}: two of its models would get one name; convert each by itself, with -o")


@contextmanager
def folders_for(outputs: Iterable[Path]) -> Iterator[None]:
    """Make the folders that these files go into. One that stays empty is removed again."""
    made: list[Path] = []
    try:
        for output in outputs:
            made += [parent for parent in reversed(output.parents) if not os.path.lexists(parent)]
            with writing(output):
                output.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in reversed(made):
            with suppress(OSError):  # it holds a model
                parent.rmdir()
