"""Label values that clients choose, such as model names and tenants: few enough, and none that a server refused."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from epp.api.request import DEFAULT_FAIRNESS_ID

OVERFLOW = "other"
MAX_VALUES = 1000
MAX_VALUE_LENGTH = 200
MAX_UNDECIDED = 20
"""Of each kind: values whose requests all ended with no word from a server, as when the picker refused them."""

Value = tuple[str, str]
"""A kind, such as `model`, and a value of it."""

_KIND_OF_LABEL = {"model_name": "model", "target_model_name": "model", "model": "model", "fairness_id": "tenant"}


@dataclass(slots=True)
class _Unproven:
    """A value that no server has accepted yet."""

    open_requests: int = 0
    is_refused: bool = False
    cleanups: list[Callable[[], object]] = field(default_factory=list)


class ClientLabels:
    """A new value gets its series at once, but keeps them only if a server accepts a request that has it."""

    def __init__(self) -> None:
        self.limits: dict[str, int] = {}
        self._values: defaultdict[str, set[str]] = defaultdict(set)
        self._unproven: dict[Value, _Unproven] = {}
        self._undecided: defaultdict[str, dict[str, None]] = defaultdict(dict)

    @property
    def has_unproven(self) -> bool:
        return bool(self._unproven)

    def capped(self, kind: str, value: str) -> str:
        known = self._values[kind]
        if value not in known:
            if len(known) >= self.limits.get(kind, MAX_VALUES) or len(value) > MAX_VALUE_LENGTH:
                return OVERFLOW
            known.add(value)
            if value not in ("", DEFAULT_FAIRNESS_ID) and kind in _KIND_OF_LABEL.values():
                self._unproven[kind, value] = _Unproven()
        return value

    def on_forgotten(self, labels: Sequence[str], values: Sequence[str], cleanup: Callable[[], object]) -> None:
        """Calls `cleanup` when any of the values of these labels is forgotten."""
        for label, value in zip(labels, values, strict=False):
            if (unproven := self._unproven.get((_KIND_OF_LABEL.get(label, ""), value))) is not None:
                unproven.cleanups.append(cleanup)

    def without_forgotten(self, labels: Sequence[str], values: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            OVERFLOW if label in _KIND_OF_LABEL and value not in self._values[_KIND_OF_LABEL[label]] else value
            for label, value in zip(labels, values, strict=True)
        )

    def hold(self, values: Sequence[Value]) -> bool:
        """Keeps a request's values while it is open, since gauges count it under them. True if any is unproven."""
        for kind, value in values:
            if value not in self._values[kind]:
                self.capped(kind, value)
        held = list(self._unproven_among(values)) if self._unproven else ()
        for _, unproven in held:
            unproven.open_requests += 1
        return bool(held)

    def settle(self, values: Sequence[Value], was_held: bool, accepted: bool | None) -> None:
        """A request has ended. `accepted` is None if no server passed judgement on it."""
        forgotten: list[_Unproven] = []
        for (kind, value), unproven in self._unproven_among(values):
            undecided = self._undecided[kind]
            undecided.pop(value, None)
            unproven.open_requests -= was_held and unproven.open_requests > 0
            unproven.is_refused |= accepted is False
            if accepted:
                del self._unproven[kind, value]
            elif unproven.is_refused:
                forgotten += self._forget(kind, value)
            else:
                undecided[value] = None
                if len(undecided) > MAX_UNDECIDED:
                    del undecided[oldest := next(iter(undecided))]
                    forgotten += self._forget(kind, oldest)
        for unproven in forgotten:
            for cleanup in unproven.cleanups:
                cleanup()

    def _forget(self, kind: str, value: str) -> list[_Unproven]:
        if self._unproven[kind, value].open_requests:  # The last of them will settle it.
            return []
        self._values[kind].remove(value)
        return [self._unproven.pop((kind, value))]

    def _unproven_among(self, values: Sequence[Value]) -> Iterator[tuple[Value, _Unproven]]:
        return ((value, self._unproven[value]) for value in dict.fromkeys(values) if value in self._unproven)
