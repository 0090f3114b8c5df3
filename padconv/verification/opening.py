"""Open the two models of a request, and apply the signature and the sizes that the user chose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from padconv.runtimes.dataflow import Dataflow
from padconv.runtimes.facts import ModelFacts
from padconv.runtimes.runner import Runner
from padconv.runtimes.session import RunError
from padconv.runtimes.unrounding import rounds_explicitly
from padconv.schemas.errors import UnsupportedError, naming
from padconv.schemas.interface import fix_inputs, pin, pin_dims
from padconv.schemas.model import Model
from padconv.schemas.names import file_names
from padconv.verification.matching.interface import check_names
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Pair
from padconv.verification.request import Origin, Request
from padconv.verification.segments.branches import inlined, taken_branches

_RANDOM = "Random", "Bernoulli", "Multinomial"  # prefixes of the random operators' names


def open_pair(request: Request, scratch: Path, announce: Callable[[ComparedModel], None] = lambda _: None) -> Pair:
    options = request.options
    contents = request.a.read(), request.b.read()
    signature = options.signature or _implied_signature(*contents) or _implied_signature(*reversed(contents))
    a_name, b_name = file_names(request.a.label, request.b.label)
    fixed = _fix_inputs(contents[0], signature, request.origin)
    if fixed and request.a.format == "onnx":
        _inline_decided_branches(ModelFacts(request.a, contents[0], for_engine=True), scratch)
    a = ComparedModel(a_name, request.a, contents[0], signature, request.origin.outputs if request.origin else ())
    a.changes += [f"input '{name}' fixed, as --set asks" for name in fixed]
    b = ComparedModel(b_name, request.b, contents[1], signature)
    for model, other in ((a, b), (b, a)):
        model.float_products = not model.lite and not rounds_explicitly(other.graph)
        # The source of a conversion is not what ships, so it may run with other settings than the defaults.
        lenient = (request.origin is not None and model is a) or model.has_overflowing_kernels
        model.runner = Runner(model, scratch, options.tflite_runtime, partial(announce, model), lenient)
    pair = Pair(a, b, options, request.policy, request.origin)
    _check_signature(pair)
    for name, shape in options.input_shapes.items():
        if a.signature.inputs.get(name, name) not in fixed and (owner := _owner(pair, name)):
            with naming(owner.source.label):
                pin(owner.graph, {name: shape}, owner.signature.inputs)
    _pin_named_dims(pair)
    _pin_batch(pair)
    check_names(pair)
    for model in (a, b):
        for port in model.inputs:
            if port.stored.kind not in "biuf":
                raise UnsupportedError(f"no samples can be made for input '{port.name}' of {model} ({port.stored})")
    return pair


def _fix_inputs(source: Model, signature: str | None, origin: Origin | None) -> list[str]:
    """Turn the inputs that --set removed into constants of the source, and return their names."""
    if origin is None or not origin.fixed_inputs:
        return []
    source.choose(signature if len(source.signatures) > 1 else None)
    fix_inputs(source.graph, origin.fixed_inputs, {})
    return list(origin.fixed_inputs)


def _inline_decided_branches(facts: ModelFacts, scratch: Path) -> None:
    """Drop the branches that --set has ruled out, since those need not even load."""
    graph, runner = facts.graph, Runner(facts, scratch)
    with contextlib.suppress(RunError):
        while True:
            flow = Dataflow(facts)
            undecided = flow.run_time | flow.after({node for node in flow.nodes if node.op.startswith(_RANDOM)})
            if not (decided := [node for node in flow.nodes if node.op == "If" and node.input(0) not in undecided]):
                return
            graph.nodes = inlined(graph, taken_branches(runner, graph, decided, [{}])[0]).nodes


def _pin_batch(pair: Pair) -> None:
    """With --dynamic-batch, the models are compared on single samples, and `checks/batch.py` runs the batch."""
    origin = pair.origin or Origin()
    for model in (pair.a, pair.b):
        for port in (port for port in model.inputs if port.name in origin.batch_inputs):
            order = origin.moved.get(port.name, range(port.rank)) if model is pair.b else range(port.rank)
            port.shape = tuple(1 if a == origin.batch_inputs[port.name] else n for a, n in zip(order, port.shape))


def _implied_signature(several: Model, other: Model) -> str | None:
    """Return the signature of `several` that the other model's metadata names as its source, or None."""
    keys = [signature.key for signature, _ in several.signatures]
    recorded = other.metadata.signature
    if len(keys) > 1 and len(other.signatures) <= 1 and recorded is not None and recorded.key in keys:
        return recorded.key
    return None


def _check_signature(pair: Pair) -> None:
    key = pair.options.signature
    if key and key not in (pair.a.signature.key, pair.b.signature.key):
        model = pair.a if pair.a.lite else pair.b
        with naming(model.source.label):
            model.model.choose(key)  # raises an error that lists the available keys


def _owner(pair: Pair, name: str) -> ComparedModel | None:
    """Return the model that has this input. In a conversion, None means that `--outputs` removed the input."""
    for model in (pair.a,) if pair.origin else (pair.a, pair.b):
        if name in model.signature.inputs or any(port.name == name for port in model.graph.inputs):
            return model
    return None if pair.origin and name else pair.a


def _pin_named_dims(pair: Pair) -> None:
    """Apply `--dim`. A conversion has already fixed these sizes in B, and the samples take them from there."""
    if pair.origin is None:
        pin_dims([pair.a.graph, pair.b.graph], pair.options.dims)
