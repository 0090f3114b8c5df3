"""Generate a model's inputs, in realistic ranges and according to what each input is used for."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padconv.runtimes.arithmetic import dequantize
from padconv.schemas.graph import Array, DType, Tensor
from padconv.verification.inputs import ranges, recipes
from padconv.verification.inputs.attention import AttentionInputs
from padconv.verification.inputs.domains import Domain, domain_of, joint_domain
from padconv.verification.inputs.recipes import Recipe
from padconv.verification.inputs.running import Trial
from padconv.verification.inputs.sizes import Shapes
from padconv.verification.inputs.textures import large_integers, padding_mask, textured
from padconv.verification.inputs.uses import Uses
from padconv.verification.pair import Link, Pair

IntegerRange = tuple[int, int] | None
# These are tried in turn if a model rejects the integers that its operators seemed to allow.
INTEGER_RANGES: Sequence[IntegerRange] = (None, (0, 1), (1, 1), (0, 0))
MOST_COMBINATIONS = 64  # of flag values; if there are more, they are drawn at random
_MOST_FLAGS_IN_A_TENSOR, _MOST_CHOICES = 3, 12
_SIZE_FACTORS = (0.7, 1.2)  # for a few floats that determine a size, such as a text-to-speech model's speed
_FEW = 8
_MOST_CHANNELS = 4
_LARGEST_COUNT = 300  # the largest size to try because the model compares an input with it
_LENGTH_NAME = re.compile(r"(^|_)(len|lens|length|lengths)($|[_:])")


@dataclass
class _Input:
    """What the two graphs show about one input."""

    link: Link
    domain: Domain | None = None  # for plain integers
    expected: ranges.Range | None = None
    quantized: bool = False  # the input or its first consumer is quantised, so the scale sets the range
    decides_sizes: bool = False
    tables_differ: bool = False  # it indexes a table that is larger in one model
    wide_recipes: Sequence[Recipe] = ()  # the recipes with large values that this input may get

    @property
    def dtype(self) -> DType:
        return self.link.a.stored

    @property
    def integer_range(self) -> tuple[int, int]:
        """The range of integers that both models accept. One of them may have been narrowed to int32."""
        types = [np.iinfo(x.stored) for x in (self.link.a, self.link.b) if x.stored.kind in "iu"]
        return max(each.min for each in types), min(each.max for each in types)

    @property
    def is_mask(self) -> bool:
        return "mask" in self.link.a.name.lower() and not self.quantized

    @property
    def is_length(self) -> bool:
        """Whether the input holds the length of each sequence in a padded batch."""
        tensor = self.link.a
        return self.domain is not None and tensor.rank <= 1 and bool(_LENGTH_NAME.search(tensor.name.lower()))

    @property
    def is_limited(self) -> bool:
        """Whether the input's role rules out large values."""
        by_operator = self.domain is not None and self.domain.limited
        return by_operator or self.quantized or self.decides_sizes or self.is_mask or self.is_length

    def choices(self) -> list[Array | None]:
        """Return the values to try if the input is a flag or a mode. None stands for any other value."""
        size = self.link.a.size or math.inf
        if self.dtype.kind == "b" and size <= _MOST_FLAGS_IN_A_TENSOR:
            return [np.array(flags) for flags in itertools.product([True, False], repeat=int(size))]
        if self.domain and size == 1 and 0 < len(self.domain.compared) <= _MOST_CHOICES:
            return [*map(np.array, self.domain.compared), None]
        return []


class Generator:
    """Generates samples. Values outside the ranges that the graph expects are used only with `wide`."""

    def __init__(self, pair: Pair, links: Sequence[Link], seed: int, wide: bool) -> None:
        self.pair, self.seed = pair, seed
        self.inputs = _read_inputs(pair, links, wide)
        self.choices = {each.link.a: choices for each in self.inputs if (choices := each.choices())}
        self.combinations = math.prod(map(len, self.choices.values()))
        self.attention = AttentionInputs((pair.a.graph, pair.b.graph), links)
        self.predicts_sizes = any(each.decides_sizes and each.dtype.kind == "f" for each in self.inputs)
        self.has_integers = any(each.domain for each in self.inputs)

    def recipes(self) -> list[Recipe]:
        """Return the recipes to use: three that suit any model, and those whose range suits one of its inputs."""
        floats = [each for each in self.inputs if each.dtype.kind in "fc" and not each.is_limited]
        wanted = {
            recipes.STANDARDISED: bool(floats),
            recipes.EXPECTED: any(each.expected and not _is_usual(each.expected) for each in floats),
            recipes.AUDIO: any(recipes.AUDIO in each.wide_recipes for each in self.inputs),
            recipes.TIMESTAMPS: any(recipes.TIMESTAMPS in each.wide_recipes for each in self.inputs),
        }
        return [recipes.SIGNED, recipes.PIXELS, recipes.UNIT, *(recipe for recipe, used in wanted.items() if used)]

    def trial(self, shapes: Shapes, number: int, recipe: Recipe, integers: IntegerRange = None) -> Trial:
        rng = np.random.default_rng([self.seed, number])
        chosen = self._flags(number, rng)
        values, extreme = {}, False
        labels: dict[str, None] = {}
        for each in self.inputs:
            tensor, shape = each.link.a, shapes[each.link.a]
            flag = chosen.get(tensor)
            if flag is not None and (integers is None or each.dtype.kind == "b"):
                value = flag.reshape(shape)
                labels[f"'{tensor.name}' {value.tolist()}"] = None
            elif each.is_mask and integers is None:
                value = padding_mask(recipe.padding, shape, rng)
            elif each.dtype.kind == "b":
                value = rng.random(shape) < 0.5
            elif each.domain and integers is not None:
                value = rng.integers(*integers, shape, endpoint=True)
            elif each.domain and recipe in each.wide_recipes and recipe.integers:
                largest = min(recipe.integers, each.integer_range[1])
                value, extreme = large_integers(largest, each.integer_range[0] < 0, shape, rng), True
                labels[f"integers up to {largest}"] = None
            elif each.domain:
                value = _integers(each, each.domain, shapes, number, recipe, rng)
            else:
                (low, high), unexpected = _float_range(each, shape, recipe)
                value = self._floats(each, low, high, textured(recipe.texture, shape, rng), rng)
                extreme |= unexpected
                labels[f"values from {low:.4g} to {high:.4g}"] = None
            values[tensor] = np.asarray(value).astype(each.dtype, order="C")
        label = ", ".join(itertools.islice(labels, 3)) or "generated values"
        return Trial(self.attention.counted(values), label=label, extreme=extreme)

    def _flags(self, number: int, rng: np.random.Generator) -> dict[Tensor, Array | None]:
        """Choose the flags' values for sample `number`. Consecutive numbers go through every combination."""
        chosen = {}
        for tensor, choices in self.choices.items():
            number, place = divmod(number, len(choices))
            chosen[tensor] = choices[rng.integers(len(choices)) if self.combinations > MOST_COMBINATIONS else place]
        return chosen

    def _floats(self, each: _Input, low: float, high: float, unit: Array, rng: np.random.Generator) -> Array:
        link = each.link
        quant = self.pair.a.quants.get(link.a) or self.pair.b.quants.get(link.b)
        if quant is not None:
            bounds = np.iinfo(each.dtype if each.dtype.kind in "iu" else quant.dtype)
            stored = np.asarray(np.rint(bounds.min + (unit + 1) / 2 * (bounds.max - bounds.min)))
            # A float model gets values that the quantised model can represent, so that both see the same input.
            return stored if each.dtype.kind in "iu" else dequantize(stored, quant)
        if each.dtype == np.float64:
            unit = unit + rng.uniform(-1e-7, 1e-7, unit.shape) * (np.abs(unit) < 1)  # add bits that float32 cannot hold
        if each.dtype.kind == "c":
            unit = unit + 1j * rng.uniform(-1, 1, unit.shape)
        return np.asarray((low + high) / 2 + unit * (high - low) / 2)


def _read_inputs(pair: Pair, links: Sequence[Link], wide: bool) -> list[_Input]:
    uses, found = Uses(pair.a.graph.nodes + pair.b.graph.nodes), []
    for link in links:
        tensors = {link.a, link.b}
        each = _Input(link, decides_sizes=not tensors.isdisjoint(uses.sizes))
        quant = pair.a.quants.get(link.a) or pair.b.quants.get(link.b)
        if quant is not None:
            each.quantized, each.expected = True, quant.range
        elif each.dtype.kind in "iu":
            each.domain = domain_of(link.a, each.dtype, uses)
            if link.b.stored == link.a.stored and pair.origin is None:
                other = domain_of(link.b, each.dtype, uses)
                each.tables_differ = 0 < each.domain.vocabulary != other.vocabulary > 0
                each.domain = joint_domain(each.domain, other)
            low, high = each.integer_range
            each.domain.narrow(low, high)
            each.domain.compared = [n for n in each.domain.compared if low <= n <= high]
            if each.decides_sizes:
                each.domain.compared = [n for n in each.domain.compared if 0 <= n <= _LARGEST_COUNT]
        elif each.dtype.kind == "f":
            each.expected = ranges.expected_range(link.a, uses.users, pair.a.quants)
            each.quantized = ranges.first_quantization(link.a, uses.users, pair.a.quants) is not None
        narrowed = each.dtype.kind == "f" and not tensors.isdisjoint(uses.narrow_casts)
        if wide and not (each.is_limited or narrowed or tensors & uses.indices or tensors & uses.halves):
            each.wide_recipes = _wide_recipes(link.a)
        found.append(each)
    return found


def _wide_recipes(tensor: Tensor) -> list[Recipe]:
    if tensor.stored.kind not in "iuf" or tensor.stored.itemsize == 1:
        return []
    found = [recipes.PIXELS]
    sides = [size for size in tensor.shape[1:] if not isinstance(size, int) or size > _MOST_CHANNELS]
    is_image = tensor.rank == 4 and len(sides) > 1
    if not is_image:
        found.append(recipes.AUDIO)
    if tensor.stored.itemsize == 8:
        found.append(recipes.TIMESTAMPS)
    return found


def _is_usual(expected: ranges.Range) -> bool:
    """Return whether a fixed recipe already covers about this range."""
    low, high = expected
    return any(
        _lies_within(usual, expected) and high - low <= 4 * (usual[1] - usual[0])
        for usual in ((-1, 1), (0, 1), (-4, 4), (0, 255))
    )


def _lies_within(inner: ranges.Range, outer: ranges.Range) -> bool:
    margin = (outer[1] - outer[0]) / 100
    return outer[0] - margin <= inner[0] and inner[1] <= outer[1] + margin


def _float_range(each: _Input, shape: tuple[int, ...], recipe: Recipe) -> tuple[ranges.Range, bool]:
    """Return the range of the values, and whether it may be outside what the model was designed for."""
    ordinary = (-1.0, 1.0)
    if each.expected and (each.quantized or recipe.floats is None):
        return each.expected, not each.quantized and not _lies_within(each.expected, (-4, 4))
    if each.decides_sizes and math.prod(shape) <= _FEW:
        return _SIZE_FACTORS, False
    if recipe.floats is None or not recipe.wide:
        return recipe.floats or ordinary, False
    if each.expected and _lies_within(recipe.floats, each.expected):
        return recipe.floats, False
    return (recipe.floats, True) if recipe in each.wide_recipes else (ordinary, False)


def _integers(
    each: _Input, domain: Domain, shapes: Shapes, number: int, recipe: Recipe, rng: np.random.Generator
) -> Array:
    shape = shapes[each.link.a]
    if domain.distinct:
        count = math.prod(shape)
        return np.asarray(domain.low + rng.permutation(max(domain.high - domain.low + 1, count))[:count]).reshape(shape)
    if each.is_length and not domain.limited:
        length = next((other[1] for other in shapes.values() if len(other) > 1 and other[1]), None)
        if length is not None:  # the first sequence is the longest
            lengths = np.asarray(rng.integers(1, length, shape, endpoint=True))
            lengths.flat[:1] = length
            return lengths
    if each.dtype.itemsize == 1 and not domain.limited:  # probably pixels
        unit = textured(recipe.texture, shape, rng)
        values = np.asarray(np.rint(domain.low + (unit + 1) / 2 * (domain.high - domain.low)))
    else:
        values = np.asarray(rng.integers(domain.low, domain.high, shape, endpoint=True))
    if domain.indexes and values.size > 2:
        values.flat[rng.choice(values.size, 2, replace=False)] = domain.low, domain.high
    if domain.compared and number % 2 == 0 and not each.choices():
        share = 1 / 4 if domain.indexes else 1  # an index that the model tests for is usually the padding token
        values = np.where(rng.random(shape) < share, rng.choice(domain.compared, shape), values)
    return values
