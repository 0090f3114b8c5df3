"""Write a Graph of TFLite's own operators. Weights are streamed after the tables, so they are never all in memory."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import IO, Any

import flatbuffers
import numpy as np

from padconv.formats import metadata
from padconv.formats.containers import archive
from padconv.formats.tflite import schema
from padconv.formats.tflite.flat_table import Table
from padconv.formats.tflite.versions import version_of
from padconv.formats.weights import nibbles, write_array
from padconv.schemas.errors import UnsupportedError, one_line
from padconv.schemas.graph import ABSENT, Array, Graph, Node, Tensor
from padconv.schemas.model import Model, Signature
from padconv.schemas.quantization import Quantization

FLATBUFFER_BYTES = 2**31 - 2**27  # above this, weights go into offset buffers
_ALIGNMENT = 16
_PREPEND = {"offset": "PrependUOffsetTRelativeSlot"}


def write_tflite(model: Model, file: IO[bytes]) -> None:
    try:
        _Writer(model).write(file)
    except (OverflowError, TypeError) as error:  # NumPy's and the builder's range checks
        raise UnsupportedError(f"a size or option is too large for TFLite ({one_line(error, 80)})") from error
    archive.append_files(file, model.metadata.files)


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.builder = flatbuffers.Builder(1 << 16)
        self.graphs = {graph: index for index, graph in enumerate(model.graph.graphs())}
        self.codes: dict[tuple[str, int], int] = {}
        self.payloads: list[Array] = []
        self.buffer_of: dict[int, int] = {}
        self.shared: dict[object, int] = {}

    def write(self, file: IO[bytes]) -> None:
        builder = self.builder
        entries = [
            self._table("Metadata", name=builder.CreateString(name), buffer=self._buffer(np.frombuffer(data, np.uint8)))
            for name, data in metadata.to_tflite(self.model.metadata).items()
        ]
        inside = len(self.payloads)  # how many are vectors of the flatbuffer; metadata readers know no other kind
        subgraphs = [self._subgraph(graph) for graph in self.graphs]
        if sum(array.nbytes + 2 * _ALIGNMENT for array in self.payloads) <= FLATBUFFER_BYTES:
            inside = len(self.payloads)
        # Each buffer first points at a placeholder, and is patched once the tables' length is known.
        vector, span = {"data": builder.CreateByteVector(b"")}, {"offset": 1, "size": 1}
        buffers = [self._table("Buffer", **(vector if i < inside else span)) for i in range(len(self.payloads))]
        root = self._table(
            "Model",
            version=3,
            operator_codes=self._offsets([self._code(*key) for key in self.codes]),
            subgraphs=self._offsets(subgraphs),
            description=builder.CreateString(self.model.metadata.description or "Converted by padconv."),
            buffers=self._offsets([self._table("Buffer"), *buffers]),
            metadata=self._offsets(entries) if entries else 0,
            signature_defs=self._offsets([self._signature()]),
        )
        builder.Finish(root, b"TFL3")
        self._stream(bytearray(builder.Output()), buffers, file)

    def _stream(self, head: bytearray, buffers: list[int], file: IO[bytes]) -> None:
        """Write the tables, and after them each payload, where its buffer now points."""
        gaps, end = [], len(head)
        for buffer, array in zip(buffers, self.payloads):
            start = (end + 4 + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
            table = Table(memoryview(head), len(head) - buffer, "Buffer")
            if table.has("offset"):
                struct.pack_into("<Q", head, table.position_of("offset"), start)
                struct.pack_into("<Q", head, table.position_of("size"), array.nbytes)
            else:
                struct.pack_into("<I", head, table.position_of("data"), start - 4 - table.position_of("data"))
            gaps.append(start - end)
            end = start + array.nbytes
        file.write(head)
        for gap, array in zip(gaps, self.payloads):
            file.write(bytes(gap - 4) + struct.pack("<I", array.nbytes % 2**32))
            write_array(file, array)
        file.write(bytes(_ALIGNMENT))  # XNNPACK may read this far past a tensor

    def _table(self, kind: str, /, **values: Any) -> int:
        slots, fields = schema.layout(kind)
        self.builder.StartObject(slots)
        for name, value in values.items():
            field = fields[name]
            if value != field.default:
                method = _PREPEND.get(field.kind) or f"Prepend{field.kind.capitalize()}Slot"
                getattr(self.builder, method)(field.slot, value, field.default)
        return int(self.builder.EndObject())

    def _vector(self, values: Any, dtype: Any = np.int32) -> int:
        array = np.asarray(values, dtype)
        key = array.dtype.char, array.tobytes()
        if key not in self.shared:
            self.shared[key] = self.builder.CreateNumpyVector(array)
        return self.shared[key]

    def _offsets(self, tables: Sequence[int]) -> int:
        self.builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self.builder.PrependUOffsetTRelative(table)
        return int(self.builder.EndVector())

    def _buffer(self, array: Array, packed: bool = False) -> int:
        if array.size == 0:
            return 0
        if packed or id(array) not in self.buffer_of:
            self.payloads.append(nibbles(array) if packed else array)
            self.buffer_of[id(self.payloads[-1])] = len(self.payloads)
            return len(self.payloads)
        return self.buffer_of[id(array)]

    def _quantization(self, quant: Quantization) -> int:
        return self._table(
            "QuantizationParameters",
            scale=self._vector(quant.scale, np.float32),
            zero_point=self._vector(quant.zero_point, np.int64),
            quantized_dimension=quant.axis or 0,
        )

    def _tensor(self, tensor: Tensor) -> int:
        packed = bool(tensor.quant and tensor.quant.packed)
        code = schema.INT4 if packed else schema.type_code(tensor.stored)
        if code is None:
            raise UnsupportedError(f"TFLite has no type for tensor '{tensor.name}' ({tensor.stored})")
        sizes = [n if isinstance(n, int) else -1 for n in tensor.shape]
        return self._table(
            "Tensor",
            shape=self._vector([1 if n < 0 else n for n in sizes]),
            buffer=0 if tensor.data is None else self._buffer(tensor.data, packed),
            name=self.builder.CreateString(tensor.name),
            quantization=self._quantization(tensor.quant) if tensor.quant else 0,
            shape_signature=self._vector(sizes) if -1 in sizes else 0,
            type=code,
            is_variable=tensor.variable,
            has_rank=True,
        )

    def _subgraph(self, graph: Graph) -> int:
        extra = [t for node in graph.nodes for t in node.attrs.get("intermediates", ()) if t is not ABSENT]
        index = {tensor: i for i, tensor in enumerate(dict.fromkeys(graph.tensors() + extra))}
        tensors = self._offsets([self._tensor(tensor) for tensor in index])
        index[ABSENT] = -1
        return self._table(
            "SubGraph",
            tensors=tensors,
            inputs=self._vector([index[t] for t in graph.inputs]),
            outputs=self._vector([index[t] for t in graph.outputs]),
            operators=self._offsets([self._operator(node, index) for node in graph.nodes]),
            name=self.builder.CreateString(graph.name or ("main" if graph is self.model.graph else "subgraph")),
        )

    def _operator(self, node: Node, index: dict[Tensor, int]) -> int:
        attrs, fields = dict(node.attrs), {}
        if "custom" in attrs:
            fields["custom_options"] = self.builder.CreateByteVector(attrs.pop("custom"))
        if "intermediates" in attrs:
            fields["intermediates"] = self._vector([index[t] for t in attrs.pop("intermediates")])
        for key in schema.SUBGRAPH_OPTIONS:
            if f"{key}_graph" in attrs:
                attrs[f"{key}_subgraph_index"] = self.graphs[attrs.pop(f"{key}_graph")]
        kind = schema.options_table(node.op)
        if kind and (attrs or not node.version):
            fields["builtin_options"] = self._options(kind, attrs)
            fields["builtin_options_type"] = schema.OPTION_CODES[kind]
        return self._table(
            "Operator",
            opcode_index=self.codes.setdefault((node.op, node.version or version_of(node)), len(self.codes)),
            inputs=self._vector([index[t] for t in node.inputs]),
            outputs=self._vector([index[t] for t in node.outputs]),
            **fields,
        )

    def _options(self, kind: str, attrs: dict[str, Any]) -> int:
        key = kind, repr(attrs)
        if key not in self.shared:
            for name, value in attrs.items():
                if element := schema.option_vector_type(name):
                    attrs[name] = self.builder.CreateString(value) if element is str else self._vector(value, element)
            self.shared[key] = self._table(kind, **attrs)
        return self.shared[key]

    def _code(self, op: str, version: int) -> int:
        custom = op.startswith(schema.CUSTOM_PREFIX)
        number = schema.OPERATOR_CODES.get("CUSTOM" if custom else op)
        if number is None or op.startswith(("STABLEHLO", "REDUCE_WINDOW")):  # the reader skips their options
            raise UnsupportedError(f"padconv cannot write operator {op}")
        return self._table(
            "OperatorCode",
            custom_code=self.builder.CreateString(op.removeprefix(schema.CUSTOM_PREFIX)) if custom else 0,
            version=version,
            builtin_code=number,
            deprecated_builtin_code=min(number, 127),
        )

    def _signature(self) -> int:
        graph, signature = self.model.graph, self.model.metadata.signature or Signature()
        index = {tensor: i for i, tensor in enumerate(graph.tensors())}

        def side(tensors: list[Tensor], names: dict[str, str]) -> int:
            by_name = {tensor.name: tensor for tensor in tensors}
            ports = {key: by_name[name] for key, name in names.items() if name in by_name}
            named = set(ports.values())
            for tensor in (tensor for tensor in dict.fromkeys(tensors) if tensor not in named):
                key = tensor.name
                while key in ports:
                    key += "_"
                ports[key] = tensor
            create = self.builder.CreateString
            return self._offsets(
                [self._table("TensorMap", name=create(k), tensor_index=index[t]) for k, t in ports.items()]
            )

        return self._table(
            "SignatureDef",
            inputs=side(graph.inputs, signature.inputs),
            outputs=side(graph.outputs, signature.outputs),
            signature_key=self.builder.CreateString(signature.key),
        )
