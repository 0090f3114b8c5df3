"""Read an ONNX file into a Graph of its own operators, sorted, with local functions inlined."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from padconv.formats import metadata
from padconv.formats.onnx_tensors import Values
from padconv.formats.onnx_types import dtype_of
from padconv.formats.onnx_wire import without_weights
from padconv.schemas import limits
from padconv.schemas.errors import MALFORMED, InvalidInputError, UnsupportedError, one_line
from padconv.schemas.graph import ABSENT, OPAQUE, Graph, Node, Open, Tensor
from padconv.schemas.model import Model

Scope: TypeAlias = MutableMapping[str, Tensor]
_Attribute = onnx.AttributeProto
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def read_onnx(data: memoryview, folder: Path) -> Model:
    try:
        skeleton, weights = without_weights(data)
        proto = onnx.ModelProto.FromString(skeleton)
        if not proto.graph.output:
            raise ValueError("it holds no graph with outputs")
        opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
        if not opsets and proto.ir_version >= 3:
            raise ValueError("it names no operator set")
        for function in proto.functions:
            opsets = {_domain(entry.domain): entry.version for entry in function.opset_import} | opsets
        reader = Reader(folder, proto.functions)
        graph = reader.graph(proto.graph, {}, {}, 0, weights)
        properties = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
        model = Model("onnx", graph, metadata.from_onnx(_text(proto.doc_string), properties), opsets)
        model.data_files = [folder / name for name in reader.values.files]
        return model
    except (*MALFORMED, DecodeError) as error:
        cause = one_line(error, 80)
        raise InvalidInputError(f"the ONNX file is truncated or damaged ({cause}); copy or export it again") from error


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _declared(info: onnx.ValueInfoProto) -> Tensor:
    kind = info.type.tensor_type
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else Open(_text(d.dim_param).strip("?"))
        for d in kind.shape.dim
    )
    return Tensor(dtype_of(kind.elem_type), shape, _text(info.name), ranked=kind.HasField("shape"))


def _names_read(node: onnx.NodeProto) -> Iterable[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            own = {*(t.name for t in graph.initializer), *(v.name for v in graph.input)}
            own.update(name for inner in graph.node for name in inner.output)
            used = [*(name for inner in graph.node for name in _names_read(inner)), *(v.name for v in graph.output)]
            yield from (name for name in used if name not in own)


def _sorted(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes in an order that can run, as near as possible to the file's."""
    nodes = list(nodes)
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{maker[name] for name in _names_read(node) if name in maker} for node in nodes]
    if all(max(earlier, default=-1) < index for index, earlier in enumerate(needs)):
        return nodes
    followers: dict[int, list[int]] = {}
    for index, earlier in enumerate(needs):
        for other in earlier:
            followers.setdefault(other, []).append(index)
    ready, order = [index for index, earlier in enumerate(needs) if not earlier], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for index in followers.get(done, ()):
            needs[index].remove(done)
            if not needs[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        raise ValueError("its nodes form a cycle")
    return [nodes[index] for index in order]


class Reader:
    def __init__(self, folder: Path | None = None, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self.values = Values(folder)
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}
        self.sizes: dict[tuple[str, str, str], int] = {}
        self.inlined = 0

    def graph(
        self, proto: onnx.GraphProto, outer: Scope, bound: dict[str, Any], depth: int, raw: dict[int, memoryview]
    ) -> Graph:
        own: Scope = {}
        for index, tensor in enumerate(proto.initializer):
            own[tensor.name] = Tensor.constant(self.values.dense(tensor, raw.get(index)), name=_text(tensor.name))
        for sparse in proto.sparse_initializer:
            own[sparse.values.name] = Tensor.constant(self.values.sparse(sparse), name=_text(sparse.values.name))
        graph = Graph(name=_text(proto.name))
        constants = set(own)
        for info in proto.input:
            if info.name not in constants:  # an initializer that is listed as an input is a constant
                if info.name in own or not info.name:
                    raise ValueError(f"input '{_text(info.name)}' is nameless or declared twice")
                own[info.name] = _declared(info)
                graph.inputs.append(own[info.name])
        scope = ChainMap(own, outer) if outer else own
        self._nodes(proto.node, scope, bound, depth, graph.nodes, "")
        for info in [*proto.value_info, *proto.output]:
            tensor = own.get(info.name)
            if tensor is not None and tensor.producer and info.HasField("type"):
                declared = _declared(info)
                tensor.dtype, tensor.shape, tensor.ranked = declared.dtype, declared.shape, declared.ranked
        graph.outputs = [_find(scope, info.name) for info in proto.output]
        return graph

    def call(
        self, function: onnx.FunctionProto, inputs: Sequence[Tensor], attrs: dict[str, Any], label: str, depth: int = 0
    ) -> tuple[list[Node], list[Tensor]]:
        """The nodes of a function's body, applied to `inputs`, and their results."""
        scope: Scope = dict.fromkeys(function.input, ABSENT) | dict(zip(function.input, inputs))
        defaults = {a.name: self.attribute(a, {}, {}, depth) for a in function.attribute_proto}
        nodes: list[Node] = []
        self._nodes(function.node, scope, defaults | attrs, depth + 1, nodes, f"{label}/")
        return nodes, [scope.get(name, ABSENT) for name in function.output]

    def _size(self, protos: Iterable[onnx.NodeProto], depth: int) -> int:
        """How many nodes these become, found without building them."""
        _check_depth(depth)
        total = 0
        for proto in protos:
            key = proto.domain, proto.op_type, proto.overload
            if key in self.functions and key not in self.sizes:
                self.sizes[key] = self._size(self.functions[key].node, depth + 1)
            total += 1 + self.sizes.get(key, 0)
            total += sum(self._size(a.g.node, depth + 1) for a in proto.attribute if a.HasField("g"))
        return total

    def _nodes(
        self,
        protos: Sequence[onnx.NodeProto],
        scope: Scope,
        bound: dict[str, Any],
        depth: int,
        nodes: list[Node],
        prefix: str,
    ) -> None:
        _check_depth(depth)
        if self.functions and depth == 0 and self._size(protos, 0) > limits.NODES:
            raise UnsupportedError(f"the model's functions expand to more than the limit of {limits.NODES} nodes")
        for proto in _sorted(protos):
            inputs = [_find(scope, name) if name else ABSENT for name in proto.input]
            attrs = {}
            for a in proto.attribute:
                value = bound.get(a.ref_attr_name) if a.ref_attr_name else self.attribute(a, scope, bound, depth)
                if value is not None:
                    attrs[_text(a.name)] = value
            domain, op, names = _domain(proto.domain), _text(proto.op_type), list(proto.output)
            name = prefix + _text(proto.name) if proto.name else ""
            function = self.functions.get((proto.domain, proto.op_type, proto.overload))
            if function is not None:
                body, outputs = self.call(function, inputs, attrs, name or prefix + _text(names[0]), depth)
                nodes += body
                if len(outputs) < len(names):
                    raise ValueError(f"function {op} has too few outputs")
                outputs = [_renamed(t, prefix + _text(n), nodes) if n else ABSENT for n, t in zip(names, outputs)]
            elif op == "Constant" and not domain:
                [(key, value)] = attrs.items()
                dtype = OPAQUE if key.startswith("value_string") else _CONSTANT_TYPES.get(key)
                outputs = [Tensor.constant(value, dtype, name=prefix + _text(names[0]))]
            else:
                outputs = [Tensor(OPAQUE, (), prefix + _text(n), ranked=False) if n else ABSENT for n in names]
                if not any(names):
                    raise ValueError(f"a {op} node has no output")
                nodes.append(Node(f"{domain}.{op}" if domain else op, inputs, outputs, attrs, name))
            for key, tensor in zip(names, outputs, strict=True):
                if key and depth == 0 and key in scope:
                    raise ValueError(f"tensor '{_text(key)}' is written twice")
                scope[key] = tensor

    def attribute(self, a: onnx.AttributeProto, scope: Scope, bound: dict[str, Any], depth: int) -> Any:
        match a.type or _untyped(a):
            case _Attribute.INT:
                return a.i
            case _Attribute.INTS:
                return list(a.ints)
            case _Attribute.FLOAT:
                return a.f
            case _Attribute.FLOATS:
                return list(a.floats)
            case _Attribute.STRING:
                return _text(a.s)
            case _Attribute.STRINGS:
                return [_text(s) for s in a.strings]
            case _Attribute.TENSOR:
                return self.values.dense(a.t)
            case _Attribute.SPARSE_TENSOR:
                return self.values.sparse(a.sparse_tensor)
            case _Attribute.GRAPH:
                return self.graph(a.g, scope, bound, depth + 1, {})
        return a


def _untyped(a: onnx.AttributeProto) -> int:
    """The type of an attribute from before ONNX stored one."""
    used = {field.name for field, _ in a.ListFields()}
    kinds = {"i": "INT", "ints": "INTS", "f": "FLOAT", "floats": "FLOATS", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
    return next((int(getattr(_Attribute, kind)) for field, kind in kinds.items() if field in used), 0)


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise InvalidInputError(f"functions or subgraphs nest deeper than the limit of {limits.NESTING}")


def _find(scope: Scope, name: str) -> Tensor:
    if name not in scope:
        raise ValueError(f"nothing gives tensor '{_text(name)}' a value")
    return scope[name]


def _renamed(tensor: Tensor, name: str, nodes: list[Node]) -> Tensor:
    nodes.append(Node("Identity", [tensor], [Tensor(OPAQUE, (), name, ranked=False)]))
    return nodes[-1].output
