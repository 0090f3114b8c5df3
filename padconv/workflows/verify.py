"""Verification from files: find the two models of a pair, and run many pairs at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from padconv.formats.containers.source import Source, open_all, open_one
from padconv.schemas.errors import InternalError, InvalidInputError, PadconvError, UnsupportedError, owning_bugs
from padconv.schemas.model import other
from padconv.schemas.options import TARGETS, VerifyOptions
from padconv.schemas.report import Report, Verdict
from padconv.verification.cost.job import CostJob
from padconv.verification.job import Child, Job
from padconv.workflows.draft import Progress
from padconv.workflows.paths import is_named_as_model, model_files, renamed

Pair = tuple[Path, Path | None]
_VERDICTS: dict[int, Verdict] = {UnsupportedError.exit_code: "unverified", InternalError.exit_code: "bug"}


def compare_files(
    a: Path, b: Path | None, options: VerifyOptions, member: str | None, progress: Progress | None = None
) -> Report:
    with Child(progress) as child:
        return _compare(child, a, b, options, member)


def _compare(child: Child, a: Path, b: Path | None, options: VerifyOptions, member: str | None) -> Report:
    with owning_bugs(), ExitStack() as stack:
        first = _open(stack, a, member)
        second = _open(stack, b or _beside(a, first, options), member)
        kind = Job if options.min_sqnr is None else CostJob
        return child.run(kind(first, second, options))


def _open(stack: ExitStack, path: Path, member: str | None) -> Source:
    """`member` is for whichever of the two is a bundle."""
    sources = stack.enter_context(open_all(path))
    return sources[""] if "" in sources else stack.enter_context(open_one(path, member))


def _beside(path: Path, source: Source, options: VerifyOptions) -> Path:
    """A model with no partner can still be run on a target, against its own results on the processor."""
    wanted = renamed(path, other(source.format))
    found = [wanted] if wanted.exists() else [p for p in path.parent.iterdir() if _key(p) == renamed(path, "onnx")]
    found = [p for p in found if p.name != path.name]
    if not found and options.target and TARGETS[options.target] == source.format:
        return path
    if len(found) != 1:
        raise InvalidInputError(f"{path}: there is no {wanted.name} beside it; name the second model")
    return found[0]


def _key(path: Path) -> Path | None:
    """What the two files of a pair have in common."""
    return renamed(path, "onnx") if is_named_as_model(path) else None


def _models(folder: Path) -> dict[Path, list[Path]]:
    found: dict[Path, list[Path]] = {}
    for path in model_files(folder, "tflite") + model_files(folder, "onnx"):
        found.setdefault(renamed(path, "onnx").relative_to(folder), []).append(path)
    return found


def find_pairs(a: Path, b: Path | None, target: str | None = None) -> list[Pair]:
    """Models with the same name, in one folder or in two. One with no partner is paired with None.

    With a target, one in that engine's format is paired with itself.
    """
    if b is not None and not b.is_dir():
        raise InvalidInputError(f"{a}: this is a folder; name a model file inside it, or two folders")
    groups = _models(a)
    if b is not None:
        for key, paths in _models(b).items():
            groups.setdefault(key, []).extend(paths)
    for paths in groups.values():
        if len(paths) == 1 and target and is_named_as_model(paths[0], TARGETS[target]):
            paths *= 2
    if not any(len(paths) > 1 for paths in groups.values()):
        cause = "a TensorFlow SavedModel" if (a / "saved_model.pb").exists() else "a folder with no pair of models"
        raise InvalidInputError(f"{a}: this is {cause}; a pair is NAME.tflite and NAME.onnx")
    pairs: list[Pair] = []
    for _, (first, *rest) in sorted(groups.items()):
        pairs += [(first, second) for second in rest] or [(first, None)]
    return pairs


def compare_pairs(pairs: Sequence[Pair], options: VerifyOptions, jobs: int, root: Path) -> Iterator[Report]:
    """A report for each pair, in order. A bad pair is a report too, so that it hides no other."""
    with ExitStack() as stack:
        count = min(jobs, len(pairs))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)  # runs last, when the children have been stopped
        idle: SimpleQueue[Child] = SimpleQueue()
        for _ in range(count):
            idle.put(stack.enter_context(Child(None)))

        def one(pair: Pair) -> Report:
            a, b = pair
            name = a.relative_to(root) if a.is_relative_to(root) else Path(a.name)
            own = replace(options, repro=options.repro and options.repro / name.with_suffix(""))
            child = idle.get()
            try:
                return _reported(a, b, lambda: _compare(child, a, b, own, None))
            finally:
                idle.put(child)

        yield from pool.map(one, pairs)


def _reported(a: Path, b: Path | None, compare: Callable[[], Report]) -> Report:
    if b is None:
        return Report(str(a), "", "unverified", "there is no model of the same name to compare it with")
    try:
        return compare()
    except PadconvError as error:
        return Report(str(a), str(b), _VERDICTS.get(error.exit_code, "error"), str(error))
