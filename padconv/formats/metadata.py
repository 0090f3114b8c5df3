"""How each format carries the other's metadata. `docs/files.md` describes the stored form."""

from __future__ import annotations

import base64
import io
import json
from dataclasses import asdict
from typing import IO, Any

import numpy as np

from padconv.formats import archive
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import Array
from padconv.schemas.model import Metadata, Signature, State

FORMAT_VERSION = 1
_RECORD = "padconv"  # a JSON object, under this name in either format
_ENTRY, _TEXT_FILE, _BINARY_FILE = "tflite.metadata.", "tflite.file.", "tflite.file_base64."
# These describe one flatbuffer's tensors and operators by index, so they would be false of any other.
_NOT_PORTABLE = {"OfflineMemoryAllocation", "min_runtime_version", "model_control_dependencies", "buffer_location"}
_NOT_PORTABLE |= {"debug_metadata", "COMPRESSION_METADATA"}


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _record(metadata: Metadata, **more: Any) -> str | None:
    states = [
        {"input": s.input, "output": s.output, "dtype": s.initial.dtype.name, "shape": s.initial.shape}
        | ({"initial": _encode(s.initial.tobytes())} if s.initial.any() else {})
        for s in metadata.states
    ]
    content = {key: value for key, value in {"states": states, **more}.items() if value}
    return json.dumps({"format_version": FORMAT_VERSION, **content}) if content else None


def _restore(metadata: Metadata, text: str | bytes) -> None:
    record = json.loads(text)
    if record["format_version"] > FORMAT_VERSION:
        raise UnsupportedError("the model's metadata was written by a newer padconv; upgrade padconv")
    metadata.properties |= {str(key): str(value) for key, value in record.get("properties", {}).items()}
    if "signature" in record:
        stored = record["signature"]
        sides = ({str(k): str(v) for k, v in stored[side].items()} for side in ("inputs", "outputs"))
        metadata.signature = Signature(str(stored["key"]), *sides)
    for state in record.get("states", []):
        initial: Array = np.broadcast_to(np.zeros((), state["dtype"]), state["shape"])
        if "initial" in state:
            initial = np.frombuffer(base64.b64decode(state["initial"]), state["dtype"]).reshape(state["shape"])
        metadata.states.append(State(str(state["input"]), str(state["output"]), initial))


def from_tflite(description: str, entries: dict[str, Array], data: memoryview) -> Metadata:
    if "COMPRESSION_METADATA" in entries:
        raise UnsupportedError("the weights are compressed for TFLite Micro; convert the model from before compression")
    metadata = Metadata(description, entries={name: raw.tobytes() for name, raw in entries.items()})
    if _RECORD in metadata.entries:
        _restore(metadata, metadata.entries.pop(_RECORD))
    metadata.files = archive.appended_files(data)
    return metadata


def to_tflite(metadata: Metadata) -> dict[str, bytes]:
    entries = {name: data for name, data in metadata.entries.items() if name not in _NOT_PORTABLE}
    record = _record(metadata, properties=metadata.properties)
    return entries | ({_RECORD: record.encode()} if record else {})


def append_files(file: IO[bytes], files: dict[str, bytes]) -> None:
    if files:
        file.seek(0, io.SEEK_END)
        archive.append(file, files)


def from_onnx(description: str, properties: dict[str, str]) -> Metadata:
    metadata = Metadata(description)
    for key, value in properties.items():
        if key == _RECORD:
            _restore(metadata, value)
        elif key.startswith(_ENTRY):
            metadata.entries[key.removeprefix(_ENTRY)] = base64.b64decode(value)
        elif key.startswith(_TEXT_FILE):
            metadata.files[key.removeprefix(_TEXT_FILE)] = value.encode()
        elif key.startswith(_BINARY_FILE):
            metadata.files[key.removeprefix(_BINARY_FILE)] = base64.b64decode(value)
        else:
            metadata.properties[key] = value
    return metadata


def to_onnx(metadata: Metadata) -> dict[str, str]:
    properties = dict(metadata.properties)
    properties |= {_ENTRY + name: _encode(data) for name, data in metadata.entries.items()}
    for name, data in metadata.files.items():
        try:
            properties[_TEXT_FILE + name] = data.decode()
        except UnicodeDecodeError:
            properties[_BINARY_FILE + name] = _encode(data)
    record = _record(metadata, signature=metadata.signature and asdict(metadata.signature))
    return properties | ({_RECORD: record} if record else {})
