"""What one config's plugins hold beyond their own attributes, and what of that outlives a reload."""

import logging
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from epp.api.diagnostics import describe_error
from epp.api.endpoint import Endpoint
from epp.api.slot import Slot, noting_slots

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class _Kept:
    value: Any
    slots: list[Slot[Any]]
    close: Callable[[Any], object] | None

    def end(self) -> None:
        """A reload is half done by now, so a plugin's crash must not stop it."""
        try:
            if self.close is not None:
                self.close(self.value)
        except Exception as error:
            log.error("a plugin failed to close what it kept", extra=describe_error(error))


class Holdings:
    """The values that a config's plugins keep, and the slots that they made.

    Endpoints outlive configs, so a config's slots must be emptied when it ends, or every reload would add to them.
    """

    def __init__(self, previous: "Holdings | None" = None) -> None:
        self.slots: list[Slot[Any]] = []
        self._kept: dict[Hashable, _Kept] = {}
        self._on_offer = previous._kept if previous else {}

    def keep(self, key: Hashable, factory: Callable[[], T], close: Callable[[T], object] | None) -> T:
        kept = self._kept.get(key) or self._on_offer.get(key)
        if kept is None:
            with noting_slots([]) as slots:
                kept = _Kept(factory(), slots, close)
        self._kept[key] = kept
        value: T = kept.value
        return value

    def hand_over(self, successor: "Holdings | None") -> None:
        """Closes the kept values that the next config has not asked for."""
        taken = successor._kept if successor else {}
        for key, kept in self._kept.items():
            if taken.get(key) is not kept:
                self.slots += kept.slots
                kept.end()
        self._kept = {}
        if successor is not None:
            successor._on_offer = {}

    def empty_slots(self, endpoints: Iterable[Endpoint]) -> None:
        for endpoint in endpoints:
            for slot in self.slots:
                slot.pop(endpoint)
