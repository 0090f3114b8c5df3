"""Run parts of a model by themselves, and a whole model a piece at a time, so that its inner tensors can be seen."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from padconv.runtimes import auto_pad
from padconv.runtimes.copies import rewired
from padconv.runtimes.dataflow import Dataflow, is_array
from padconv.runtimes.runner import Runner, call
from padconv.runtimes.session import RunError, Session, Values
from padconv.schemas.graph import ABSENT, OPAQUE, Array, Graph, Node, SymbolicDim, Tensor

_PIECE_BYTES = 2**26  # of the results, and of the weights, of one piece
_MOST_NODES = 512  # of one piece
_KEPT_BYTES = 2**27  # of the pieces whose sessions stay open
_GROWTH = 8  # how much larger than the tensors so far a piece's results are taken to be


class Excerpt:
    """Some nodes of a model as a model of their own. It takes `inputs`, and is loaded when it first runs."""

    def __init__(self, runner: Runner, nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]):
        self.runner = runner
        computed = {tensor for node in nodes for tensor in node.outputs}
        self.constants = {tensor: tensor.data for tensor in outputs if tensor.data is not None}
        self.passed = [tensor for tensor in outputs if tensor not in computed and tensor.data is None]
        self.graph = Graph(list(inputs), list(nodes), [t for t in dict.fromkeys(outputs) if t in computed])
        self.has_variables = any(tensor.variable for node in nodes for tensor in node.inputs)
        self._session: Session | None = None
        self._loaded_for: object = None

    def as_graph(self, values: Values, fixed_sizes: bool) -> Graph:
        """Return a graph whose inputs have the types and ranks of these values."""
        lite, ports = self.runner.facts.lite, {}
        for tensor in self.graph.inputs:
            value = values[tensor]
            shape = (
                value.shape
                if fixed_sizes or lite or _is_short_list(value)
                else tuple(SymbolicDim() for _ in value.shape)
            )
            ports[tensor] = replace(
                tensor.like(), shape=shape, ranked=True, dtype=tensor.dtype if lite else value.dtype
            )
        if not lite:  # ONNX Runtime refuses an output whose declared shape or type is stale, and needs neither
            ports |= {t: replace(t, dtype=t.dtype if fixed_sizes else OPAQUE, ranked=False) for t in self.graph.outputs}
        return rewired(self.graph, ports)

    def run(self, values: Values) -> Values:
        """Return the outputs. `values` holds the inputs, and may hold more."""
        results = self.constants | {tensor: values[tensor] for tensor in self.passed}
        if not self.graph.outputs:
            return results
        fixed = self.runner.needs_fixed_sizes
        form = [x.shape if fixed or _is_short_list(x) else x.ndim for x in map(values.__getitem__, self.graph.inputs)]
        if self._session is None or form != self._loaded_for:
            self._session, self._loaded_for = self.runner.open_part(self.as_graph(values, fixed)), form
        return results | call(self._session, self.graph, values)

    def close(self) -> None:
        """Free the session. That also resets the variable tensors of a recurrent layer."""
        self._session = None


# It gets a piece, and the values before it. It runs the piece and returns its results, which it may change.
Visitor = Callable[[Excerpt, Values], Values]


class Tracer:
    """Holds only the tensors that later pieces need, so memory follows the largest piece and not the model."""

    def __init__(self, runner: Runner, flow: Dataflow) -> None:
        self.runner, self.flow = runner, flow
        self._pieces: dict[tuple[Node, ...], Excerpt] = {}
        self._kept_bytes = 0
        self._ran: set[tuple[Node, ...]] = set()

    def trace(
        self, calls: Sequence[Values], visit: Visitor, wanted: Collection[Tensor] = (), singly: bool = False
    ) -> Iterator[Values]:
        """Run the model once for each of `calls`, carrying its state. Yields each call's sources and `wanted`."""
        if not self.flow.can_be_cut:
            raise RunError("a subgraph uses a resource variable, so its inner tensors cannot be read")
        state = self.first_state()
        for piece in self._pieces.values():
            if piece.has_variables:
                piece.close()
        for sample in calls:
            kept = {*wanted, *self.flow.carried.values(), *self.flow.sources}
            [values] = self.run(self.flow.nodes, sample | state, kept, [visit], singly)
            yield values
            state = {tensor: values[later] for tensor, later in self.flow.carried.items()}

    def first_state(self) -> Values:
        facts = self.runner.facts
        state = {tensor: np.array(initial) for tensor, (_, initial) in facts.states.items()}
        if variables := [tensor for tensor in self.flow.carried if tensor not in state]:
            nodes = [node for node in facts.graph.nodes if node.op in ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE")]
            state |= Excerpt(self.runner, nodes, [], variables).run({})
        return state

    def run(
        self,
        nodes: Sequence[Node],
        given: Values,
        wanted: Collection[Tensor],
        visitors: Sequence[Visitor],
        singly: bool,
    ) -> list[Values]:
        """Run the nodes once with each visitor, and return the `wanted` tensors. With `singly`, a piece is one node."""
        flow, runs = self.flow, [dict(given) for _ in visitors]
        nodes = [node for node in nodes if not flow.run_time.isdisjoint(node.outputs)]
        last_read = {tensor: index for index, node in enumerate(nodes) for tensor in flow.reads[node]}
        last_read |= dict.fromkeys(wanted, len(nodes))
        start, largest = 0, _GROWTH * _largest(runs[0])
        while start < len(nodes):
            stop = start + 1 if singly else self._end_of_piece(nodes, start, largest)
            while True:
                results = self._run_piece(nodes[start:stop], runs, visitors)
                live = [tensor for tensor in results[0] if last_read.get(tensor, -1) >= stop]
                if stop == len(nodes) or all(tensor in wanted or is_array(results[0][tensor]) for tensor in live):
                    break
                stop = min(stop + (stop - start), len(nodes))  # a sequence cannot be passed to the next piece
            largest = max(_largest(results[0]), largest // 2)
            for values, new in zip(runs, results):
                values.update((tensor, new[tensor]) for tensor in live)
                for tensor in (t for node in nodes[start:stop] for t in flow.reads[node] if last_read[t] < stop):
                    values.pop(tensor, None)
            start = stop
            del results, new
        constants = [tensor for tensor in wanted if tensor not in flow.run_time]
        fixed = Excerpt(self.runner, flow.part(constants, ()).nodes, [], constants).run({})
        return [values | fixed for values in runs]

    def _end_of_piece(self, nodes: Sequence[Node], start: int, largest: int) -> int:
        """The lengths are powers of two, so that runs at similar sizes share their pieces."""
        length = 2 ** min(_PIECE_BYTES // max(largest, 1), _MOST_NODES).bit_length() // 2
        stop, weights = start + 1, 0
        while stop < min(start + length, len(nodes)) and weights < _PIECE_BYTES:
            if self.runner.facts.has_misread_windows and auto_pad.misread(nodes[stop]):
                break  # its pads are computed from the size of the piece's input
            weights += self._weight_bytes(nodes[stop])
            stop += 1
        return stop

    def _weight_bytes(self, node: Node) -> int:
        """As float32, which is how a piece holds quantised weights."""
        flow = self.flow
        stored = (flow.producer[t].input(0) if t in flow.producer else t for t in node.inputs if t not in flow.run_time)
        return sum(4 * tensor.data.size for tensor in stored if tensor.data is not None)

    def _run_piece(self, nodes: Sequence[Node], runs: Sequence[Values], visitors: Sequence[Visitor]) -> list[Values]:
        flow, key = self.flow, tuple(nodes)
        piece = self._pieces.get(key)
        if piece is None:
            results = [tensor for node in nodes for tensor in node.outputs if tensor is not ABSENT]
            part = flow.part(results, flow.run_time)
            piece = Excerpt(self.runner, part.nodes, part.starts, results)
        found = []
        for visit, values in zip(visitors, runs):
            if piece.has_variables and len(runs) > 1:
                piece.close()
            found.append(visit(piece, values))
        # Most long pieces run once, and freeing them lets the next reuse their memory.
        may_run_again = key in self._ran or len(key) == 1 or piece.has_variables
        self._ran.add(key)
        if may_run_again and key not in self._pieces:
            size = 2 * sum(x.nbytes for x in found[0].values() if is_array(x)) + sum(map(self._weight_bytes, nodes))
            has_subgraphs = any(node.subgraphs() for node in nodes)
            size += self.runner.facts.weight_bytes if has_subgraphs else 2**16
            if piece.has_variables or self._kept_bytes + size <= _KEPT_BYTES:
                self._pieces[key] = piece
                self._kept_bytes += size
        return found


def _is_short_list(value: Array) -> bool:
    """ONNX Runtime needs to know the length of a list of sizes, scales or axes when it loads a model."""
    return value.ndim == 1 and value.size <= 8


def _largest(values: dict[Tensor, Array]) -> int:
    return max((value.nbytes for value in values.values() if is_array(value)), default=0)
