"""One of the two models of a comparison: the facts about it, its runner, and what messages call it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from padconv.formats.containers.source import Source
from padconv.runtimes.facts import ModelFacts
from padconv.runtimes.runner import Runner
from padconv.schemas.model import Model


class ComparedModel(ModelFacts):
    runner: Runner

    def __init__(
        self, name: str, source: Source, model: Model, signature: str | None, outputs: Sequence[str] = ()
    ) -> None:
        super().__init__(source, model, signature, outputs)
        self.name = name

    def __str__(self) -> str:
        return self.name

    def attach_runner(self, scratch: Path, tflite_runtime: str, announce: Callable[[ComparedModel], None]) -> None:
        self.runner = Runner(self, scratch, tflite_runtime, lambda: announce(self))

    def notes(self) -> list[str]:
        """How what ran differs from the file."""
        notes = [f"{self} runs with {change}" for change in self.changes]
        if self.runner.fallback:
            notes.append(f"{self} {self.runner.fallback}")
        return notes
