"""Open a model as people bring it: plain, gzipped, or inside a bundle."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from padconv.formats import archive
from padconv.formats.sniff import kind_of, kind_of_start, mapped
from padconv.schemas.errors import InvalidInputError, PadconvError
from padconv.schemas.model import Format, Model

_DEPTH = 3  # containers inside containers


@dataclass(frozen=True)
class Source:
    """A plain model file that a runtime can load, and the name that the user knows it by."""

    path: Path
    format: Format
    label: str

    def read(self) -> Model:
        with naming(self.label):
            if self.format == "tflite":
                from padconv.formats.tflite_read import read_tflite

                return read_tflite(mapped(self.path))
            from padconv.formats.onnx_read import read_onnx

            return read_onnx(mapped(self.path), self.path.parent)


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Put a file's name in front of any error about it."""
    try:
        yield
    except PadconvError as error:
        if not str(error).startswith(f"{label}: "):
            error.args = (f"{label}: {error}",)
        raise


def _unpack(path: Path, scratch: Path, prefix: str, depth: int) -> dict[str, tuple[Path, Format]]:
    """Every model in a file, by member name. A file that is no bundle has the one name ''."""
    data = mapped(path)
    kind = kind_of(data)
    if kind == "tflite" or kind == "onnx":
        return {prefix: (path, kind)}
    if depth == _DEPTH:
        raise InvalidInputError(f"archives nest deeper than the limit of {_DEPTH}; unpack the model yourself")
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if kind == "gzip":
        archive.gunzip(data, folder / "model")
        return _unpack(folder / "model", scratch, prefix, depth + 1)
    found: dict[str, tuple[Path, Format]] = {}
    for index, name in enumerate(archive.member_names(data)):
        if kind_of_start(archive.member_start(data, name)) in ("tflite", "bundle") or name.lower().endswith(".onnx"):
            archive.extract(data, name, folder / str(index))
            found |= _unpack(folder / str(index), scratch, f"{prefix}/{name}" if prefix else name, depth + 1)
    return found


@contextmanager
def open_all(path: Path) -> Iterator[dict[str, Source]]:
    """The models in a file by member name, unpacked for as long as the context lasts."""
    with naming(str(path)):
        kind = kind_of(mapped(path))
    if kind == "tflite" or kind == "onnx":
        yield {"": Source(path, kind, str(path))}
        return
    with tempfile.TemporaryDirectory(prefix="padconv-", ignore_cleanup_errors=True) as scratch:
        with naming(str(path)):
            found = _unpack(path, Path(scratch), "", 0)
            if not found:
                raise InvalidInputError("the archive holds no TFLite or ONNX model; check that it is the right file")
        yield {name: Source(*where, f"{path}:{name}" if name else str(path)) for name, where in found.items()}


@contextmanager
def open_one(path: Path, member: str | None = None) -> Iterator[Source]:
    with open_all(path) as sources:
        if member is not None and "" in sources:
            raise InvalidInputError(f"{path}: this is one model, not a bundle; leave out --member")
        chosen = [s for name, s in sources.items() if member in (None, name, Path(name).name, Path(name).stem)]
        if len(chosen) != 1:
            raise InvalidInputError(f"{path}: pass --member with one of: {', '.join(sources)}")
        yield chosen[0]
