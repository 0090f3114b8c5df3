"""The user's own samples, as A takes them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from padconv.formats.containers.source import naming
from padconv.formats.samples import read_samples
from padconv.schemas.errors import InvalidInputError
from padconv.schemas.graph import Array
from padconv.schemas.interface import fits, listed
from padconv.verification.matching.links import Link, Pair
from padconv.verification.side import Values


def given_samples(pair: Pair, links: Sequence[Link], path: Path) -> list[Values]:
    samples = []
    for file, arrays in read_samples(path).items():
        with naming(str(file)):
            stacks = [_stack(pair, link, _array(pair, links, index, arrays)) for index, link in enumerate(links)]
            count = max(map(len, stacks), default=1)
            if not count or any(len(stack) not in (1, count) for stack in stacks):
                raise InvalidInputError("its arrays hold different numbers of samples, or none; give each the same")
        samples += [{k.a: np.asarray(s[n % len(s)]) for k, s in zip(links, stacks)} for n in range(count)]
    return samples


def _array(pair: Pair, links: Sequence[Link], index: int, arrays: dict[str, Array]) -> Array:
    link = links[index]
    aliases = [name for name, tensor in pair.a.signature.inputs.items() if tensor == link.a.name]
    for name in (link.a.name, *aliases, link.b.name, f"arr_{index}"):
        if name in arrays:
            return arrays[name]
    if len(links) == len(arrays) == 1:
        return next(iter(arrays.values()))
    wanted = listed(link.a.name for link in links)
    raise InvalidInputError(f"it holds {listed(arrays)}, but the inputs are {wanted}; name the arrays after them")


def _stack(pair: Pair, link: Link, array: Array) -> Array:
    """Samples along a first axis. An array may be one sample, lack its batch axis, be a stack, or have B's layout."""
    tensor, array = link.a, _typed(pair, link, array)
    stacks = [array[None], array[None, None], array, array[:, None] if array.ndim else array]
    if link.perm is not None:
        back = (0, *(np.argsort(link.perm) + 1))
        stacks += [stack.transpose(back) for stack in stacks if stack.ndim == len(back)]
    for stack in stacks:
        if stack.ndim and fits(tensor, stack.shape[1:]):
            return stack
    raise InvalidInputError(f"{list(array.shape)} does not fit input '{tensor.name}' of shape {list(tensor.shape)}")


def _typed(pair: Pair, link: Link, array: Array) -> Array:
    dtype, quant = link.a.stored, pair.a.quants.get(link.a)
    if quant is not None and array.dtype.kind == "f":
        return quant.stored(array).astype(dtype)
    if array.dtype == link.b.stored != dtype and link.b in pair.b.quants:
        return _typed(pair, link, pair.b.real(link.b, array))
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(typed, array):
        raise InvalidInputError(
            f"input '{link.a.name}' is {dtype}, which cannot hold these values; save them as {dtype}"
        )
    return typed
