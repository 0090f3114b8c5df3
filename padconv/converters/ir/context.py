"""What the stages of one conversion share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Context:
    notes: dict[str, None] = field(default_factory=dict)
    built_bytes: int = 0
    half_weights: bool = False  # the source stores float16 weights, and so will the result
    original_operators: frozenset[str] = frozenset()  # of the TFLite model that this is, or once was
    progress: Callable[[str, float], None] = lambda stage, share: None

    def note(self, text: str) -> None:
        self.notes[text] = None
