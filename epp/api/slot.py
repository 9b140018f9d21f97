"""Typed storage for plugins that cannot leak: a value lives on its request or endpoint, and dies with it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Owner(Protocol):
    _slots: dict["Slot[Any]", Any]


class Slot(Generic[T]):
    """One value per request or endpoint: `slot[request]`. With a `factory`, a missing value is made on first use."""

    __slots__ = ("_factory",)

    def __init__(self, factory: Callable[[Any], T] | None = None) -> None:
        self._factory = factory
        if (noted := _noted.get()) is not None:
            noted.append(self)

    def __getitem__(self, owner: Owner) -> T:
        slots: dict[Slot[Any], T] = owner._slots
        if self in slots or self._factory is None:
            return slots[self]
        value = slots[self] = self._factory(owner)
        return value

    def __setitem__(self, owner: Owner, value: T) -> None:
        owner._slots[self] = value

    def get(self, owner: Owner) -> T | None:
        return owner._slots.get(self)

    def pop(self, owner: Owner) -> T | None:
        value: T | None = owner._slots.pop(self, None)
        return value


_noted: ContextVar[list[Slot[Any]] | None] = ContextVar("noted slots", default=None)


@contextlib.contextmanager
def noting_slots(noted: list[Slot[Any]]) -> Iterator[list[Slot[Any]]]:
    """Adds to `noted` every slot that is made within it."""
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
