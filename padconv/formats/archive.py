"""Zip and gzip containers: MediaPipe bundles, compressed models, and files appended to a TFLite model."""

from __future__ import annotations

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from padconv.schemas import limits
from padconv.schemas.errors import InvalidInputError, one_line

_END_OF_ZIP = b"PK\x05\x06"
_DAMAGED = (zipfile.BadZipFile, zlib.error, gzip.BadGzipFile, EOFError, NotImplementedError, RuntimeError, ValueError)


class _View(io.RawIOBase):
    """A mapped file as a stream, without the copy that BytesIO would make."""

    def __init__(self, data: memoryview) -> None:
        self.data, self.at = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = max(offset + (0, self.at, len(self.data))[whence], 0)
        return self.at

    def read(self, size: int = -1) -> bytes:
        piece = bytes(self.data[self.at : None if size < 0 else self.at + size])
        self.at += len(piece)
        return piece


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        raise InvalidInputError(
            f"the archive is truncated or damaged ({one_line(error, 80)}); fetch it again"
        ) from error


def _check_size(unpacked: int, packed: int) -> None:
    most = min(limits.UNPACKED_BYTES, limits.BUILT_BYTES + limits.UNPACKED_GROWTH * packed)
    if unpacked > most:
        raise InvalidInputError(f"the archive unpacks to more than its limit of {most >> 20} MB; unpack it yourself")


def _copy(source: io.BufferedIOBase | IO[bytes], target: Path, packed: int) -> None:
    with target.open("wb") as file:
        while piece := source.read(2**22):
            _check_size(file.tell() + len(piece), packed)
            file.write(piece)


def ends_as_zip(data: memoryview) -> bool:
    return _END_OF_ZIP in bytes(data[-(2**16 + 22) :]) and zipfile.is_zipfile(_View(data))


def _entries(archive: zipfile.ZipFile, packed: int) -> list[zipfile.ZipInfo]:
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    for entry in entries:
        path = PureWindowsPath(entry.filename)
        if path.anchor or ".." in path.parts:
            raise InvalidInputError(
                f"member '{entry.filename}' points outside its archive; repack it without that path"
            )
    _check_size(sum(entry.file_size for entry in entries), packed)
    return entries


def appended_files(data: memoryview) -> dict[str, bytes]:
    if not ends_as_zip(data):
        return {}
    with _unpacking(), zipfile.ZipFile(_View(data)) as archive:
        return {entry.filename: archive.read(entry) for entry in _entries(archive, len(data))}


def append(file: IO[bytes], files: dict[str, bytes]) -> None:
    """Add files as TFLite's metadata readers expect them: uncompressed, with offsets from the start of the model."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)


def member_names(data: memoryview) -> list[str]:
    with _unpacking(), zipfile.ZipFile(_View(data)) as archive:
        return [entry.filename for entry in _entries(archive, len(data))]


def member_start(data: memoryview, name: str) -> bytes:
    with _unpacking(), zipfile.ZipFile(_View(data)) as archive, archive.open(name) as member:
        return member.read(16)


def extract(data: memoryview, name: str, target: Path) -> None:
    with _unpacking(), zipfile.ZipFile(_View(data)) as archive, archive.open(name) as member:
        _copy(member, target, len(data))


def gunzip(data: memoryview, target: Path) -> None:
    with _unpacking(), gzip.GzipFile(fileobj=_View(data)) as source:
        _copy(source, target, len(data))
