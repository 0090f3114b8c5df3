"""Read a TFLite file into a Graph of TFLite's own operators."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from padconv.formats import metadata
from padconv.formats.allowance import check_depth, check_expansion, for_nodes
from padconv.formats.tflite import schema
from padconv.formats.tflite.flat_table import Table
from padconv.formats.tflite.tensors import Tensors
from padconv.schemas.errors import MALFORMED, InvalidInputError, UnsupportedError, one_line
from padconv.schemas.graph import ABSENT, Graph, Node, Tensor
from padconv.schemas.model import Model, Signature


def read_tflite(data: memoryview) -> Model:
    try:
        return _Reader(data).model()
    except (*MALFORMED, struct.error) as error:
        cause = one_line(error, 80)
        raise InvalidInputError(
            f"the TFLite file is truncated or damaged ({cause}); copy or export it again"
        ) from error


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.root = Table(data, struct.unpack_from("<I", data)[0], "Model")
        self.tensors = Tensors(self.root)
        self.subgraphs = self.root.tables("subgraphs", "SubGraph")
        self.graphs: dict[int, tuple[Graph, list[Tensor]]] = {}
        self.codes = [self._code(code) for code in self.root.tables("operator_codes", "OperatorCode")]

    def model(self) -> Model:
        if self.root.scalar("version") != 3:
            raise UnsupportedError(f"TFLite schema version {self.root.scalar('version')} is unknown; padconv reads 3")
        if not self.subgraphs:
            raise ValueError("it holds no graph")
        self.root.check_known("a field of the model")
        model = Model("tflite", self._graph(0, 0)[0])
        for table in self.root.tables("signature_defs", "SignatureDef"):
            graph, tensors = self._graph(table.scalar("subgraph_index"), 0)
            inputs, outputs = (
                {m.text("name"): tensors[m.scalar("tensor_index")].name for m in table.tables(side, "TensorMap")}
                for side in ("inputs", "outputs")
            )
            model.signatures.append((Signature(table.text("signature_key"), inputs, outputs), graph))
        nodes = for_nodes(len(self.data))
        for graph in dict.fromkeys([model.graph, *(graph for _, graph in model.signatures)]):
            check_expansion(graph, nodes)
        entries = {
            table.text("name"): self.tensors.buffer(table.scalar("buffer"))
            for table in self.root.tables("metadata", "Metadata")
        }
        self.tensors.allowance.spend(sum(raw.size for raw in entries.values()))
        model.metadata = metadata.from_tflite(self.root.text("description"), entries, self.data)
        return model

    @staticmethod
    def _code(code: Table) -> tuple[str, int]:
        code.check_known("a field of an operator code")
        number = max(code.scalar("builtin_code"), code.scalar("deprecated_builtin_code"))
        name = schema.OPERATORS.get(number, f"BUILTIN_{number}")
        return schema.CUSTOM_PREFIX + code.text("custom_code") if name == "CUSTOM" else name, code.scalar("version")

    def _graph(self, index: int, depth: int) -> tuple[Graph, list[Tensor]]:
        check_depth(depth)
        if index in self.graphs:
            return self.graphs[index]
        if index < 0:
            raise ValueError("a subgraph index is negative")
        table = self.subgraphs[index]
        table.check_known("a field of a subgraph")
        tensors = [self.tensors.read(tensor) for tensor in table.tables("tensors", "Tensor")]
        inputs, outputs = ([_pick(tensors, i) for i in table.ints(side)] for side in ("inputs", "outputs"))
        if ABSENT in inputs + outputs or len(set(inputs)) < len(inputs):
            raise ValueError("a graph's input or output is missing or repeated")
        _name_uniquely(inputs + outputs + tensors)
        for tensor in inputs:
            tensor.data = None
        nodes = [self._node(op, tensors, depth) for op in table.tables("operators", "Operator")]
        self.graphs[index] = graph, _ = Graph(inputs, nodes, outputs, table.text("name")), tensors
        _check_order(graph)
        return self.graphs[index]

    def _node(self, table: Table, tensors: list[Tensor], depth: int) -> Node:
        op, version = self.codes[table.scalar("opcode_index")]
        inputs, outputs = ([_pick(tensors, i) for i in table.ints(side)] for side in ("inputs", "outputs"))
        if any(t.producer or t is ABSENT for t in outputs) or len(set(outputs)) < len(outputs):
            raise ValueError(f"an output of {op} is missing or written twice")
        for tensor in outputs:
            tensor.data = None
        table.check_known(f"a field of operator {op}")
        attrs = self._options(table, op)
        for key in schema.SUBGRAPH_OPTIONS:
            if f"{key}_subgraph_index" in attrs:
                attrs[f"{key}_graph"] = self._graph(attrs.pop(f"{key}_subgraph_index"), depth + 1)[0]
        if op.startswith(schema.CUSTOM_PREFIX):
            attrs["custom"] = self._custom_options(table)
        if table.ints("intermediates"):
            attrs["intermediates"] = [_pick(tensors, i) for i in table.ints("intermediates")]
        return Node(op, inputs, outputs, attrs, version=version)

    def _custom_options(self, operator: Table) -> bytes:
        raw = operator.array("custom_options", np.uint8)
        if (offset := operator.scalar("large_custom_options_offset")) > 1:
            raw = np.frombuffer(self.data, np.uint8, operator.scalar("large_custom_options_size"), offset)
        self.tensors.allowance.spend(raw.size)
        return raw.tobytes()

    @staticmethod
    def _options(operator: Table, op: str) -> dict[str, Any]:
        kind, stored = schema.options_table(op), schema.OPTIONS.get(operator.scalar("builtin_options_type"))
        if stored is None and op in schema.OPERATOR_CODES:
            raise schema.newer(f"the options table of operator {op}")
        # The runtime ignores a table of the wrong kind, as it does a missing one.
        if kind is None or stored != kind:
            return {}
        table = operator.table("builtin_options", kind)
        if table is None:
            return {}
        table.check_known(f"an option of operator {op}")
        attrs = {}
        for name, field in schema.layout(kind)[1].items():
            if field.kind != "offset":
                attrs[name] = table.scalar(name)
            elif (element := schema.option_vector_type(name)) and table.has(name):
                attrs[name] = table.text(name) if element is str else table.copied(name, element, 4).tolist()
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
        if node.op != "CUSTOM:ethos-u":  # Vela lists scratch memory among its inputs
            need(node.inputs)
        ready.update(node.outputs)
    need(graph.outputs)
