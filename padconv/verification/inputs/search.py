"""Find generated samples that both models accept: at one size, at a second size, and at the longest length."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from padconv.reports.text import counted
from padconv.runtimes.session import LoadError, RunError, Values
from padconv.runtimes.tracing import Excerpt
from padconv.schemas.graph import Tensor
from padconv.verification.inputs import generated, masks, recipes, sizes
from padconv.verification.inputs.decoder import Decoder
from padconv.verification.inputs.decoding import Decoding
from padconv.verification.inputs.generated import Generator, IntegerRange
from padconv.verification.inputs.implied import implied_sizes
from padconv.verification.inputs.lengths import LONGEST, long_lengths, named_sizes
from padconv.verification.inputs.recipes import Recipe
from padconv.verification.inputs.running import Refusal, Trial, run_both, runs_on_b
from padconv.verification.inputs.sizes import Declared, Shapes, Sizing
from padconv.verification.pair import Link, Pair

STEPS_WITH_STATE = 24
# Attention needs time and memory quadratic in the length, so a model with many such layers gets a shorter sequence.
_LONGEST_WITH_ATTENTION, _LONGEST_WITH_MUCH_ATTENTION = 4096, 1024
_MUCH_ATTENTION = 3  # layers
_LONG_PREDICTION = 2**12  # output values for 3 tokens; a vocoder's inner tensors take about 250 kB for each


@dataclass(frozen=True)
class _Attempt:
    sizing: Sizing
    shapes: Shapes
    integers: IntegerRange = None


def _looks_empty(trial: Trial) -> bool:
    """Return whether the outputs suggest an empty tensor: they are empty, not finite, or of different sizes."""
    a, b = (sorted(x.size for x in results.values()) for results in (trial.a, trial.b))
    return a != b or 0 in a or not (trial.extreme or all(np.isfinite(x).all() for x in (trial.a | trial.b).values()))


class Search:
    """`admits` is asked just before the models run at generated sizes."""

    def __init__(self, pair: Pair, links: Sequence[Link], admits: Callable[[Shapes], bool]) -> None:
        self.pair, self.links, self.options, self.admits = pair, links, pair.options, admits
        stated = pair.explicit or pair.options.min_sqnr is not None  # that applies to ordinary values
        wide = not stated and math.isinf(masks.ceiling(pair.a.graph.nodes, pair.b.graph.nodes))
        self.generator = Generator(pair, links, pair.options.seed, wide)
        self.declared = self._declared(infer=False)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.numbers = itertools.count(2**20)  # for the samples after the first size
        self.first: _Attempt | None = None  # the first size that ran, if other sizes may be tried too

    def run(self) -> list[Trial]:
        self.notes, self.warnings = [], []
        if trials := self._decoded():
            self.notes.append(f"the key-value cache was carried over {counted(len(trials), 'step')}")
            return trials
        plan = self._plan()
        dynamic = sizes.is_dynamic(self.declared) and not self.pair.stateful
        # The sample at the second size replaces one at the first, which saves a run.
        saves_one = dynamic and self.options.samples is None and self.generator.combinations == 1
        trials, attempt = self._first_size([each for each in plan if not saves_one or each is not recipes.UNIT])
        if self.pair.stateful:
            return trials
        ordinary = (value for trial in trials if not trial.extreme for value in trial.a.values())
        if any(value.dtype.kind == "f" and not np.isfinite(value).all() for value in ordinary):
            trials += self._run(attempt, [(next(self.numbers), recipes.POSITIVE)])
        if dynamic and sizes.is_dynamic(self.declared):
            trials += self._second_size(attempt) + self._longest(attempt)
            self.first = None if self.generator.predicts_sizes else attempt
        return trials

    def at_other_sizes(self) -> Iterator[Trial]:
        if self.first is not None:
            sweep = self.first.sizing.sweep(named_sizes(self.pair.a.graph, self.pair.b.graph))
            for attempt in self._attempts(sweep, self.first.integers, [self.first.shapes]):
                trial = self.generator.trial(attempt.shapes, next(self.numbers), recipes.SIGNED, attempt.integers)
                yield replace(trial, only_for_sizes=True)

    def _decoded(self) -> list[Trial]:
        """Run the model as a decoder. Returns an empty list if it is not one, or does not run as one."""
        graphs = self.pair.a.graph, self.pair.b.graph
        decoder = None if self.pair.stateful else Decoder.of(graphs, self.declared)
        if decoder and not decoder.knows_head_size:
            decoder = Decoder.of(graphs, self._declared(infer=True))
        return Decoding(self.pair, self.links, self.generator, decoder).run() if decoder else []

    def _plan(self) -> list[Recipe]:
        """Return each sample's recipe. For a stateful model large values come last, as they stay in the state."""
        usual = self.generator.recipes()
        if self.pair.stateful:
            ordinary = itertools.cycle([recipe for recipe in usual if not recipe.wide])
            count = max(self.options.samples or 0, STEPS_WITH_STATE)
            wide = [recipe for recipe in usual if recipe is recipes.PIXELS]
            return [*itertools.islice(ordinary, count - len(wide)), *wide]
        count = max(len(usual), min(self.generator.combinations, generated.MOST_COMBINATIONS))
        count = self.options.samples or count
        return list(itertools.islice(itertools.cycle(usual), count))

    def _declared(self, infer: bool) -> Declared:
        """Return the input shapes. `infer` runs ONNX's shape inference too, which costs as much as loading the file."""
        implied: dict[tuple[Tensor, int], int] = {}
        for model in (model for model in (self.pair.a, self.pair.b) if not model.lite):
            inferred = {}
            if infer:
                from onnx.shape_inference import InferenceError

                from padconv.formats.onnx.shapes import inferred_shapes

                with contextlib.suppress(InferenceError):
                    inferred = inferred_shapes(model.source.path)
            implied |= implied_sizes(model.graph, inferred)
        return sizes.declared_shapes(self.links, implied, self.options.dims)

    def _first_size(self, plan: Sequence[Recipe]) -> tuple[list[Trial], _Attempt]:
        numbered = list(enumerate(plan))
        if self.generator.predicts_sizes and sizes.is_dynamic(self.declared):
            with contextlib.suppress(Refusal):
                fewer = numbered[: self.options.samples or max(self.generator.combinations, 3)]
                trials, attempt = self._first_that_runs(self._attempts(iter([sizes.SHORTEST])), fewer)
                if any(value.size > _LONG_PREDICTION for trial in trials for value in trial.a.values()):
                    return trials, attempt
        return self._first_that_runs(self._first_attempts(), numbered)

    def _first_attempts(self) -> Iterator[_Attempt]:
        """Yield the sizes to try. They start short if the model predicts its output's length, as in text-to-speech."""
        first = sizes.SHORT if self.generator.predicts_sizes else next(sizes.sizings())
        yield from self._attempts(iter([first]))
        if sizes.is_dynamic(self.declared):
            self.declared = self._declared(infer=True)
        for integers in generated.INTEGER_RANGES if self.generator.has_integers else [None]:
            yield from self._attempts(sizes.sizings(), integers)

    def _attempts(
        self, sizings: Iterator[Sizing], integers: IntegerRange = None, seen: Sequence[Shapes] = ()
    ) -> Iterator[_Attempt]:
        for sizing in sizings:
            shapes = self.generator.attention.fitted(sizing.shapes(self.declared), self.declared)
            if shapes not in seen and not sizes.too_large(shapes, self.declared):
                seen = [*seen, shapes]
                yield _Attempt(sizing, shapes, integers)

    def _first_that_runs(
        self, attempts: Iterator[_Attempt], plan: Sequence[tuple[int, Recipe]]
    ) -> tuple[list[Trial], _Attempt]:
        """Return the first attempt that runs, with its trials. One that leaves a tensor empty is a last resort."""
        refusals, last_resort = [], None
        for attempt in (each for each in attempts if not sizes.is_dynamic(self.declared) or self.admits(each.shapes)):
            try:
                trials = self._run(attempt, plan)
                if (
                    self.generator.predicts_sizes
                    or not any(map(_looks_empty, trials))
                    or not self._is_degenerate(attempt)
                ):
                    return trials, attempt
                last_resort = last_resort or (trials, attempt)
            except Refusal as refusal:
                if refusal.is_final and (isinstance(refusal.cause, LoadError) or not self._is_degenerate(attempt)):
                    raise
                refusals.append(refusal)
        if last_resort:
            return last_resort
        if not refusals:
            raise Refusal(self.pair.a, LoadError("its inputs are too large to generate; pass --inputs"))
        raise next((refusal for refusal in refusals if refusal.model is self.pair.b), refusals[0])

    def _is_degenerate(self, attempt: _Attempt) -> bool:
        """Return whether dynamic sizes leave a tensor of A empty, as a batch of 1 does where a slice drops a row."""
        if not sizes.is_dynamic(self.declared):
            return False
        model, found = self.pair.a, []

        def visit(piece: Excerpt, values: Values) -> Values:
            results = piece.run(values)
            found.append(sizes.is_degenerate(model, piece.graph.nodes, values | results))
            return results

        with contextlib.suppress(RunError):
            list(model.tracer.trace([self.generator.trial(attempt.shapes, 0, recipes.SIGNED).sample], visit))
        return any(found)

    def _run(self, attempt: _Attempt, plan: Sequence[tuple[int, Recipe]]) -> list[Trial]:
        """Return the samples that ran. Some may fail, because generated integers and flags can be invalid."""
        if attempt.sizing.faint:
            plan = [(number, recipes.FAINT) for number, _ in plan]
        trials = (self.generator.trial(attempt.shapes, number, recipe, attempt.integers) for number, recipe in plan)
        if self.pair.stateful:
            return run_both(self.pair, self.links, list(trials))
        found: list[Trial] = []
        refusals = []
        for trial in trials:
            try:
                found += run_both(self.pair, self.links, [trial])
            except Refusal as refusal:
                if self._lacks_rows(refusal, trial):
                    raise refusal.alone() from None
                may_be_invalid = trial.extreme or self.generator.has_integers or self.generator.choices
                if refusal.is_final or not may_be_invalid:
                    raise
                if not trial.extreme:
                    refusals.append(refusal)
        if refusals and all(trial.extreme for trial in found):
            raise refusals[0]
        if refusals:
            self.warnings.append(f"{len(refusals)} of {len(plan)} generated samples were left out: {refusals[0]}")
        return found

    def _lacks_rows(self, refusal: Refusal, trial: Trial) -> bool:
        """Return whether the model failed on indices that are valid in the other model's larger table."""
        if refusal.is_final or not any(each.tables_differ for each in self.generator.inputs):
            return False
        return refusal.model is self.pair.b or runs_on_b(self.pair, self.links, trial)

    def _second_size(self, first: _Attempt) -> list[Trial]:
        """Run at a second size, to catch a dynamic dimension that a converter has made constant."""
        others = list(self._attempts(first.sizing.others(), first.integers, [first.shapes]))
        ordinary = itertools.cycle([recipes.UNIT, recipes.SIGNED])
        plan = [(next(self.numbers), next(ordinary)) for _ in range(max((self.options.samples or 0) // 3, 1))]
        try:
            return self._first_that_runs(iter(others), plan)[0]
        except Refusal as refusal:
            if refusal.model is self.pair.b or any(map(self._b_runs_alone, others)):
                raise refusal.alone() from None
        self.warnings.append(
            f"the dynamic dimensions were tried at one size only, as {self.pair.a} runs at no other: "
            f"{sizes.format_shapes(first.shapes)}"
        )
        return self._run(first, plan) if self.options.samples is None else []

    def _b_runs_alone(self, attempt: _Attempt) -> bool:
        """Return whether B runs at a size that A rejects. That is allowed if B is padconv's own conversion."""
        trial = self.generator.trial(attempt.shapes, 0, recipes.SIGNED, attempt.integers)
        return self.pair.origin is None and runs_on_b(self.pair, self.links, trial)

    def _longest(self, first: _Attempt) -> list[Trial]:
        """Run the longest sequence that position tables and clamps call for. Images have neither, and are skipped."""
        if any(len(shape) > 3 for shape in first.shapes.values()):
            return []
        layers = sum("SOFTMAX" in node.op.upper() or "Attention" in node.op for node in self.pair.a.graph.walk())
        most = _LONGEST_WITH_ATTENTION if layers else LONGEST
        if layers >= _MUCH_ATTENTION:
            most = _LONGEST_WITH_MUCH_ATTENTION
        lengths, b_tables = long_lengths(self.pair.a.graph, self.pair.b.graph, first.sizing.length, most)
        if lengths and self.generator.predicts_sizes:
            self.notes.append("no long sequence was tried, since the model's output would be far longer still")
            return []
        sizings = (replace(first.sizing, length=length) for length in lengths)
        for attempt in (x for x in self._attempts(sizings, first.integers, [first.shapes]) if self.admits(x.shapes)):
            trial = self.generator.trial(attempt.shapes, next(self.numbers), recipes.UNIT, first.integers)
            try:
                return run_both(self.pair, self.links, [trial])
            except Refusal as refusal:
                fits_b = bool(b_tables) and attempt.sizing.length <= min(b_tables)
                if refusal.model is self.pair.b or (fits_b and self._b_runs_alone(attempt)):
                    raise refusal.alone() from None
        return []
