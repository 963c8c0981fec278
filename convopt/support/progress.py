"""Long loops report here; whoever wants to show progress installs a tracker."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")
Tracker = Callable[[Sequence[Any], str], Iterable[Any]]

tracker: ContextVar[Tracker] = ContextVar("tracker", default=lambda items, description: items)


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    return tracker.get()(items, description) if items else items
