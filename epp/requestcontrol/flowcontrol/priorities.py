"""The priorities in use, which a ceiling policy ranks each band among."""

from collections.abc import Collection

FORGOTTEN_AFTER_SECONDS = 600.0


class PrioritiesInUse:
    """Objectives give the priorities, so a client cannot add to them."""

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}

    def note(self, priority: int, now: float) -> None:
        self._seen_at[priority] = now

    def ranked(self, priority: int, listed: Collection[int], now: float) -> list[int]:
        """This one, 0, those that the config lists, and any that a request has had lately. Highest first."""
        recent = (seen for seen, at in self._seen_at.items() if now - at < FORGOTTEN_AFTER_SECONDS)
        return sorted({priority, 0, *listed, *recent}, reverse=True)
