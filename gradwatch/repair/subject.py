"""What `resync()` mends."""

from typing import Protocol

from gradwatch.tracking.models import Models
from gradwatch.tracking.optimizers import Optimizers
from gradwatch.tracking.search import Searcher


class Subject(Protocol):
    """What a watch remembers of its models and optimizers, or what was noted of them under GRADWATCH_DISABLE."""

    models: Models
    optimizers: Optimizers
    search: Searcher
