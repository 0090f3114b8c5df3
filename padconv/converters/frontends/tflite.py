"""TFLite operators to IR operators.

DEQUANTIZE leaves its result quantised, so only the file's tensor in `source` tells whether a kernel sees integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from padconv.converters import registry
from padconv.converters.frontends.base import Frontend
from padconv.converters.frontends.checks import check_tflite_node
from padconv.converters.ir import layout, symbolic
from padconv.converters.ir.builder import Context
from padconv.formats.tflite.schema import UNREADABLE
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import ABSENT, OPAQUE, Graph, Node, Tensor, name_set
from padconv.schemas.model import State

# Options that choose among kernels or repeat what the tensors say, and so do not change what an operator means.
_HARMLESS = name_set(
    "asymmetric_quantize_inputs quantized_bias_type pot_scale_int16 depth_multiplier values_count num num_splits "
    "in_data_type out_data_type out_type output_type idx_out_type validate_indices intermediates"
)
# These kernels work on stored integers, whatever scale their output declares.
_KEEP_INTEGERS = name_set(
    "RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK GATHER GATHER_ND TILE "
    "BROADCAST_TO REVERSE_V2 DEPTH_TO_SPACE SPACE_TO_DEPTH BATCH_TO_SPACE_ND MAX_POOL_2D AVERAGE_POOL_2D "
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
)
_COMPLEX_MOVES = name_set("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE")
_COMPILED = {
    "CUSTOM:edgetpu-custom-op": "the model is compiled for the Edge TPU; convert the file from before edgetpu_compiler",
    "CUSTOM:ethos-u": "the model is compiled for Ethos-U; convert the file from before Vela",
    "CUSTOM:Flex": "a Flex operator runs in TensorFlow itself; export without SELECT_TF_OPS, or cut with --outputs",
}


class TFLiteFrontend(Frontend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.variables: dict[str, Tensor] = {}  # the value that each resource variable has at this point
        self.state_inputs: dict[str, tuple[Tensor, State]] = {}
        self.initialising = False
        self.assigned: set[str] = set()  # the variables that a run may change

    @property
    def declared(self) -> Tensor:
        """The result as the file declares it."""
        return self.source.output

    def knows(self, op: str) -> bool:
        return op in registry.from_tflite

    def explain(self, node: Node) -> str:
        reasons = (why for prefix, why in _COMPILED.items() if node.op.startswith(prefix))
        return next(reasons, node.attrs.get(UNREADABLE, ""))

    def check(self, node: Node, inputs: list[Tensor]) -> None:
        if UNREADABLE in node.attrs:
            raise UnsupportedError(node.attrs[UNREADABLE])
        check_tflite_node(node, inputs)

    def value(self, tensor: Tensor) -> Tensor:
        if tensor.variable and tensor not in self.values:
            self.context.note("recurrent state that TFLite keeps between runs starts from zero at every run")
            self.values[tensor] = self.full(symbolic.fixed_shape(tensor.shape), 0, tensor.dtype)
        return super().value(tensor)

    def to_nchw(self, x: Tensor) -> Tensor:
        """From TFLite's NHWC to the NCHW of IR operators, at any rank."""
        return self.transpose(x, layout.channels_first(x.rank))

    def to_nhwc(self, x: Tensor) -> Tensor:
        return self.transpose(x, layout.channels_last(x.rank))

    def activate(self, x: Tensor, code: int) -> Tensor:
        if code == 4:
            return self.op("Tanh", x)
        if code not in range(4):
            raise UnsupportedError(f"fused activation {code} is not supported")
        return self.clip(x, *[(-np.inf, np.inf), (0, np.inf), (-1, 1), (0, 6)][code])

    def fused(self, x: Tensor, code: int) -> Tensor:
        if code > 3:  # LiteRT's kernels, recurrent ones aside, skip these silently, and XNNPACK refuses them
            raise UnsupportedError("a fused TANH or SIGN_BIT means different things to different TFLite kernels")
        return self.activate(x, code)

    def translate(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        handler = registry.from_tflite.get(node.op)
        if handler is None:
            raise UnsupportedError(self.explain(node))
        if any(t.dtype == OPAQUE and t is not ABSENT for t in node.inputs + node.outputs):
            raise UnsupportedError("string and variant tensors are not supported")
        known, options = registry.keywords(handler), dict(node.attrs)
        activation = 0
        if known is not None:
            if "fused_activation_function" not in known:
                activation = options.pop("fused_activation_function", 0)
            for name in options.keys() - known:
                if options.pop(name) and name not in _HARMLESS:
                    raise UnsupportedError(f"option {name} is not supported")
        results = self._call(handler, inputs, options)
        if activation:
            results = [self.fused(results[0], activation)]
        if node.op in _KEEP_INTEGERS and (quant := node.inputs[node.op == "SPLIT"].quant) and quant.axis is None:
            results = [
                r if declared.quant == quant else self.op("Raw", self.requantize(r, quant), quant=quant)
                for r, declared in zip(results, node.outputs)
            ]
        return [self._conform(result, declared) for result, declared in zip(results, node.outputs)]

    def _call(self, handler: registry.Handler, inputs: Sequence[Tensor], options: dict[str, Any]) -> list[Tensor]:
        arguments = [None if tensor is ABSENT else tensor for tensor in inputs]
        if not any(tensor.dtype.kind == "c" for tensor in inputs) or self.source.op in ("REAL", "IMAG", "COMPLEX_ABS"):
            return registry.results(handler(self, *arguments, **options))
        if self.source.op not in _COMPLEX_MOVES or any(tensor.dtype.kind == "c" for tensor in inputs[1:]):
            raise UnsupportedError("arithmetic on complex tensors is not supported")
        moved = [registry.results(handler(self, part, *arguments[1:], **options))[0] for part in self.parts(inputs[0])]
        return [self.complex(*moved)]

    def complex(self, real: Tensor, imaginary: Tensor) -> Tensor:
        """A complex tensor, which exists only until something takes its parts."""
        return self.typed("Complex", [real, imaginary], [Tensor(np.dtype(np.complex64), real.shape)])[0]

    def parts(self, x: Tensor) -> list[Tensor]:
        if x.producer is None or x.op != "Complex":
            raise UnsupportedError("a complex tensor has to come from RFFT2D")
        return x.producer.inputs

    def _conform(self, result: Tensor, declared: Tensor) -> Tensor:
        """Give a result the type and quantisation that the file declares."""
        if declared.quant is not None:
            if declared.quant.axis is not None and result.data is None:
                raise UnsupportedError("its result is quantised per channel")
            if result.dtype.kind in "iu":
                return self.op("Real", self.cast(result, declared.stored), quant=declared.quant)
            return self.requantize(result, declared.quant)
        if result.quant is not None and declared.dtype.kind in "iu":
            result = self.op("Raw", result, quant=result.quant)
        if result.dtype != declared.dtype and not {result.dtype.kind, declared.dtype.kind} <= {"i", "u"}:
            raise InvalidInputError(f"it gives {result.dtype}, but its output is declared as {declared.dtype}")
        return self.cast(result, declared.dtype)


def variable_key(handle: Node) -> str:
    return "/".join(filter(None, [handle.attrs.get("container"), handle.attrs.get("shared_name")])) or "variable"


def tflite_to_ir(graph: Graph, context: Context) -> tuple[Graph, list[State]]:
    """The IR graph, with each resource variable as one more input and one more output."""
    frontend = TFLiteFrontend(context)
    setup = {g for node in graph.nodes if node.op == "CALL_ONCE" for g in node.subgraphs()}
    for node in (n for g in graph.graphs() if g not in setup for n in g.nodes if n.op == "ASSIGN_VARIABLE"):
        handle = node.input(0).producer
        frontend.assigned.add(variable_key(handle) if handle else "")
    result = frontend.main(graph)
    # A float output may still be quantised, as DEQUANTIZE leaves it so for the passes to see.
    result.outputs = [frontend.requantize(t, declared.quant) for t, declared in zip(result.outputs, graph.outputs)]
    for key, (tensor, state) in frontend.state_inputs.items():
        result.inputs.append(tensor)
        result.outputs.append(frontend.requantize(frontend.variables[key], tensor.quant))
        context.note(f"variable '{key}' became input '{state.input}'; feed it output '{state.output}' of the last run")
    return result, [state for _, state in frontend.state_inputs.values()]
