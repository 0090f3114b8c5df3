"""Stored inputs: a .npz or .npy file, or a folder of them. Nothing is ever unpickled."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from padconv.schemas.errors import InvalidInputError, one_line
from padconv.schemas.graph import Array


def read_samples(path: Path) -> dict[Path, dict[str, Array]]:
    """The arrays of each file, by name. The array of a .npy file has the empty name."""
    files = sorted(p for p in path.iterdir() if p.suffix.lower() in (".npy", ".npz")) if path.is_dir() else [path]
    if not files:
        raise InvalidInputError(f"{path}: the folder holds no .npy or .npz file; save samples with numpy.savez")
    return {file: _arrays(file) for file in files}


def _arrays(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise InvalidInputError(f"{path}: no such file; check the path")
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY", b"\x80")):
                raise ValueError("it is neither .npy nor .npz")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else {name: loaded[name] for name in loaded.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        cause = "it holds pickled objects, which could run code" if "pickle" in str(error) else one_line(error, 80)
        raise InvalidInputError(f"{path}: cannot read samples ({cause}); save plain arrays with numpy.savez") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise InvalidInputError(f"{path}: '{name}' is no array of numbers; save plain arrays with numpy.savez")
    return arrays


def write_sample(path: Path, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez would, but with any name for an array and no timestamp."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
