"""Read a TFLite file into a Graph of TFLite's own operators. Weights stay views of the file."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from padconv.formats import metadata
from padconv.formats import tflite_schema as schema
from padconv.formats.flat_table import Table
from padconv.formats.tflite_sparse import densify
from padconv.schemas import limits
from padconv.schemas.errors import MALFORMED, InvalidInputError, UnsupportedError, one_line
from padconv.schemas.graph import ABSENT, FLOAT, OPAQUE, Array, Graph, Node, Open, Tensor
from padconv.schemas.model import Model, Signature
from padconv.schemas.quantization import Quantization

# Slots after our schema's last that hold only an index into debug information.
_HARMLESS_SLOTS = {"SubGraph": {5}, "Operator": {13}}


def read_tflite(data: memoryview) -> Model:
    try:
        return _Reader(data).model()
    except (*MALFORMED, struct.error) as error:
        cause = one_line(error, 80)
        raise InvalidInputError(
            f"the TFLite file is truncated or damaged ({cause}); copy or export it again"
        ) from error


def _newer(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is newer than padconv's TFLite schema; export the model without that feature")


def _known(table: Table, kind: str, what: str) -> Table:
    if set(table.newer_slots()) - _HARMLESS_SLOTS.get(kind, set()):
        raise _newer(what)
    return table


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.root = Table(data, struct.unpack_from("<I", data)[0], "Model")
        self.buffers = self.root.tables("buffers", "Buffer")
        self.subgraphs = self.root.tables("subgraphs", "SubGraph")
        self.graphs: dict[int, tuple[Graph, list[Tensor]]] = {}
        self.entries_left = len(data)  # tables may be shared, so their number needs its own bound
        self.dense_bytes_left = limits.BUILT_BYTES + limits.SPARSE_GROWTH * len(data)
        self.codes = [self._code(code) for code in self.root.tables("operator_codes", "OperatorCode")]

    def model(self) -> Model:
        if self.root.scalar("version") != 3:
            raise UnsupportedError(f"TFLite schema version {self.root.scalar('version')} is unknown; padconv reads 3")
        if not self.subgraphs:
            raise ValueError("it holds no graph")
        # The model's own newer slots list external buffers; a tensor that uses one is refused by name.
        if max(self.root.newer_slots(), default=0) > 9:
            raise _newer("a field of the model")
        model = Model("tflite", self._graph(0, 0)[0])
        for table in self.root.tables("signature_defs", "SignatureDef"):
            graph, tensors = self._graph(table.scalar("subgraph_index"), 0)
            inputs, outputs = (
                {m.text("name"): tensors[m.scalar("tensor_index")].name for m in table.tables(side, "TensorMap")}
                for side in ("inputs", "outputs")
            )
            model.signatures.append((Signature(table.text("signature_key"), inputs, outputs), graph))
        entries = {m.text("name"): self._bytes(m.scalar("buffer")) for m in self.root.tables("metadata", "Metadata")}
        model.metadata = metadata.from_tflite(self.root.text("description"), entries, self.data)
        return model

    @staticmethod
    def _code(code: Table) -> tuple[str, int]:
        number = max(code.scalar("builtin_code"), code.scalar("deprecated_builtin_code"))
        name = schema.OPERATORS.get(number, f"BUILTIN_{number}")
        return schema.CUSTOM_PREFIX + code.text("custom_code") if name == "CUSTOM" else name, code.scalar("version")

    def _bytes(self, index: int) -> Array:
        buffer = self.buffers[index]
        offset = buffer.scalar("offset")
        if offset > 1:
            return np.frombuffer(self.data, np.uint8, buffer.scalar("size"), offset)
        return buffer.array("data", np.uint8)

    def _graph(self, index: int, depth: int) -> tuple[Graph, list[Tensor]]:
        if depth > limits.NESTING:
            raise InvalidInputError(f"subgraphs call themselves or nest deeper than the limit of {limits.NESTING}")
        if index in self.graphs:
            return self.graphs[index]
        if index < 0:
            raise ValueError("a subgraph index is negative")
        table = _known(self.subgraphs[index], "SubGraph", "a field of a subgraph")
        tensor_tables, operators = table.tables("tensors", "Tensor"), table.tables("operators", "Operator")
        self.entries_left -= len(tensor_tables) + len(operators)
        if self.entries_left < 0:
            raise ValueError("it lists more tensors than it has bytes")
        tensors = [self._tensor(t) for t in tensor_tables]
        inputs, outputs = ([_pick(tensors, i) for i in table.ints(side)] for side in ("inputs", "outputs"))
        if ABSENT in inputs + outputs or len(set(inputs)) < len(inputs):
            raise ValueError("a graph's input or output is missing or repeated")
        _name_uniquely(inputs + outputs + tensors)
        for tensor in inputs:
            tensor.data = None
        nodes = [self._node(op, tensors, depth) for op in operators]
        self.graphs[index] = graph, _ = Graph(inputs, nodes, outputs, table.text("name")), tensors
        _check_order(graph)
        return self.graphs[index]

    def _tensor(self, table: Table) -> Tensor:
        name, code = table.text("name"), table.scalar("type")
        _known(table, "Tensor", f"the storage of tensor '{name}' (an external buffer)")
        if code not in schema.TYPE_NAMES:
            raise _newer(f"the data type of tensor '{name}'")
        dtype, sizes, signature = schema.dtype_of(code), table.ints("shape"), table.ints("shape_signature")
        if len(sizes) > limits.RANK:
            raise UnsupportedError(f"tensor '{name}' has rank {len(sizes)}; the limit is {limits.RANK}")
        declared = signature if len(signature) == len(sizes) else sizes
        shape = tuple(Open() if min(n, s) < 0 else n for n, s in zip(sizes, declared))
        tensor = Tensor(dtype, shape, name, variable=bool(table.scalar("is_variable")))
        index = table.scalar("buffer")
        raw = self._bytes(index) if index else None
        if raw is not None and raw.size and dtype != OPAQUE and not tensor.variable:
            tensor.data = self._values(table, raw, code, tuple(sizes))
            tensor.shape = tensor.data.shape
        elif raw is not None and raw.size and dtype == OPAQUE:
            tensor.data = np.empty((), object)
        tensor.quant = self._quantization(table, tensor, code == schema.INT4)
        if tensor.quant:
            tensor.dtype = FLOAT
        return tensor

    def _values(self, table: Table, raw: Array, code: int, shape: tuple[int, ...]) -> Array:
        dtype, count = schema.dtype_of(code), math.prod(shape)
        if min(shape, default=0) < 0:
            raise ValueError("a constant has a negative size")
        if code == schema.INT4:
            values = np.stack([(raw << 4).view(np.int8) >> 4, raw.view(np.int8) >> 4], axis=1).reshape(-1)
        else:
            values = raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
        sparsity = table.table("sparsity", "SparsityParameters")
        if sparsity is None or not sparsity.has("dim_metadata"):
            return values[:count].reshape(shape)
        self.dense_bytes_left -= count * dtype.itemsize
        if self.dense_bytes_left < 0:
            raise UnsupportedError(f"sparse tensor '{table.text('name')}' is over the limit for unpacked weights")
        return densify(sparsity, values, shape)

    @staticmethod
    def _quantization(table: Table, tensor: Tensor, packed: bool) -> Quantization | None:
        params = table.table("quantization", "QuantizationParameters")
        if params is None or tensor.dtype.kind not in "iu":
            return None
        if params.scalar("details_type") or params.newer_slots():
            raise _newer(f"the quantisation of tensor '{tensor.name}' (blockwise, multi-axis or custom)")
        scale, zero = params.array("scale", np.float32), params.array("zero_point", np.int64)
        # Wide integers are quantised only as biases, whose scale the kernels derive for themselves.
        if not scale.any() or (tensor.dtype.itemsize > 2 and tensor.data is None):
            return None
        if not (np.isfinite(scale) & (scale >= 0)).all():
            raise ValueError(f"tensor '{tensor.name}' has a negative or infinite scale")
        axis = params.scalar("quantized_dimension") if tensor.rank > 1 else 0
        if scale.size > 1 and (axis < 0 or tensor.shape[axis] != scale.size):
            raise ValueError(f"tensor '{tensor.name}' has {scale.size} scales, unlike its axis {axis}")
        bounds = np.iinfo(tensor.dtype)
        if zero.size and not bounds.min <= zero.min() <= zero.max() <= bounds.max:
            raise ValueError(f"tensor '{tensor.name}' has a zero point outside its type")
        return Quantization.of(tensor.dtype, scale, zero if zero.size else 0, axis, packed)

    def _node(self, table: Table, tensors: list[Tensor], depth: int) -> Node:
        op, version = self.codes[table.scalar("opcode_index")]
        inputs, outputs = ([_pick(tensors, i) for i in table.ints(side)] for side in ("inputs", "outputs"))
        if any(t.producer or t is ABSENT for t in outputs):
            raise ValueError(f"an output of {op} is missing or written twice")
        for tensor in outputs:
            tensor.data = None
        _known(table, "Operator", f"a field of operator {op}")
        attrs = self._options(table, op)
        for key in schema.SUBGRAPH_OPTIONS:
            if f"{key}_subgraph_index" in attrs:
                attrs[f"{key}_graph"] = self._graph(attrs.pop(f"{key}_subgraph_index"), depth + 1)[0]
        if op.startswith(schema.CUSTOM_PREFIX):
            attrs["custom"] = table.array("custom_options", np.uint8).tobytes()
        if table.ints("intermediates"):
            attrs["intermediates"] = [_pick(tensors, i) for i in table.ints("intermediates")]
        return Node(op, inputs, outputs, attrs, version=version)

    @staticmethod
    def _options(operator: Table, op: str) -> dict[str, Any]:
        kind = schema.options_table(op)
        # The runtime ignores a table of the wrong kind, as it does a missing one.
        if kind is None or schema.OPTIONS.get(operator.scalar("builtin_options_type")) != kind:
            return {}
        table = operator.table("builtin_options", kind)
        if table is None:
            return {}
        _known(table, kind, f"an option of operator {op}")
        attrs = {}
        for name, field in schema.layout(kind)[1].items():
            if field.kind != "offset":
                attrs[name] = table.scalar(name)
            elif (element := schema.option_vector_type(name)) and table.has(name):
                attrs[name] = table.text(name) if element is str else table.array(name, element).tolist()
        return attrs


def _pick(tensors: list[Tensor], index: int) -> Tensor:
    if not -1 <= index < len(tensors):
        raise ValueError(f"tensor {index} does not exist")
    return ABSENT if index == -1 else tensors[index]


def _name_uniquely(tensors: list[Tensor]) -> None:
    """Old files leave names out or repeat them. The first to hold a name keeps it."""
    ordered = list(dict.fromkeys(tensors))
    taken, seen = {t.name for t in ordered}, set()
    for index, tensor in enumerate(ordered):
        if not tensor.name or tensor.name in seen:
            tensor.name = f"{tensor.name or 'tensor'}_{index}"
            while tensor.name in taken:
                tensor.name += "_"
            taken.add(tensor.name)
        seen.add(tensor.name)


def _check_order(graph: Graph) -> None:
    ready = set(graph.inputs)
    if any(t.producer for t in ready):
        raise ValueError("an operator writes to an input")

    def need(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor in ready or tensor.data is not None or tensor.variable or tensor is ABSENT:
                continue
            if tensor.size != 0 or tensor.producer:
                raise ValueError(f"tensor '{tensor.name}' is used before anything gives it a value")
            tensor.data = np.zeros([n if isinstance(n, int) else 0 for n in tensor.shape], tensor.stored)

    for node in graph.nodes:
        need(node.inputs)
        ready.update(node.outputs)
    need(graph.outputs)
