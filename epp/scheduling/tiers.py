"""Which endpoints a profile is offered, from the most wanted to the last resort.

The tiers are fixed. Health comes first, then capacity, then the steerers' preferences in the config's order. When a
profile's filters leave nothing of one offer, the least important demand is given up for the next.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from epp.api.endpoint import Endpoint, Health
from epp.scheduling.record import Narrowing

HEALTH, CAPACITY = "health", "capacity"


@dataclass(slots=True)
class Offer:
    endpoints: Sequence[Endpoint]
    narrowings: Sequence[Narrowing] = ()
    worst_health: Health = Health.HEALTHY
    over_capacity: bool = False


@dataclass(slots=True)
class Tiers:
    candidates: Sequence[Endpoint]
    healthy: Sequence[Endpoint]
    """The same object as `candidates` if all of them are."""
    full: Collection[Endpoint]
    avoided: Sequence[tuple[str, Collection[Endpoint]]]
    """By each steerer that avoids any."""

    def offers(self) -> Iterable[Offer]:
        if self.healthy is self.candidates and not self.full and not self.avoided:
            return (Offer(self.candidates),)
        return self._ranked_offers()

    def _ranked_offers(self) -> Iterator[Offer]:
        for health, by_health in self._by_health():
            well = by_health[0].after if by_health else self.candidates
            with_room = _without(well, [(CAPACITY, self.full)])
            if has_room := bool(with_room) or not self.full or any(each not in self.full for each in well):
                yield from self._by_preference(well, [*by_health, *with_room], health, over_capacity=False)
            if with_room or not has_room:
                yield from self._by_preference(well, by_health, health, over_capacity=True)

    def testable(self) -> Sequence[Endpoint]:
        """What a prober may choose from: every demand holds but that of health."""
        if not self.full and not self.avoided:
            return self.candidates
        with_room = [endpoint for endpoint in self.candidates if endpoint not in self.full]
        steps = _without(with_room, self.avoided)
        return steps[-1].after if steps else with_room

    def _by_health(self) -> Iterator[tuple[Health, list[Narrowing]]]:
        everyone, offered = self.candidates, 0
        for health in Health:
            well = [each for each in everyone if each.health <= health] if health else self.healthy
            if len(well) > offered:
                offered = len(well)
                yield health, [Narrowing(HEALTH, everyone, well)] if offered < len(everyone) else []

    def _by_preference(
        self, well: Sequence[Endpoint], steps: list[Narrowing], health: Health, over_capacity: bool
    ) -> Iterator[Offer]:
        allowed = steps[-1].after if steps else well
        preferences = _without(allowed, self.avoided)
        for count in range(len(preferences), 0, -1):
            yield Offer(preferences[count - 1].after, [*steps, *preferences[:count]], health, over_capacity)
        yield Offer(allowed, steps, health, over_capacity)


def _without(endpoints: Sequence[Endpoint], unwanted: Sequence[tuple[str, Collection[Endpoint]]]) -> list[Narrowing]:
    """Removes each group in turn, except one that would leave nothing."""
    steps = []
    for name, group in unwanted:
        if group and 0 < len(kept := [each for each in endpoints if each not in group]) < len(endpoints):
            steps.append(Narrowing(name, endpoints, kept))
            endpoints = kept
    return steps
