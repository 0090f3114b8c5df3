"""Former names, for callers that have yet to move."""

from padconv.runtimes.session import Values
from padconv.verification.models import ComparedModel as Side

__all__ = ["Side", "Values"]
