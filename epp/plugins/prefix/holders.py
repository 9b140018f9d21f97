"""A match's `held` for a prefix that much of a large pool has, such as a system prompt, made without visiting each."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

H = TypeVar("H", bound=Hashable)


class Holders(Mapping[H, int]):
    """Leading blocks by holder. It iterates from the longest match to the shortest."""

    __slots__ = ("_few", "_many")

    def __init__(self, few: dict[H, int], many: Sequence[tuple[Mapping[H, Any], int]]) -> None:
        """`many` has live sets of holders, each with its blocks, longest first. All are shorter than `few`."""
        self._few = few
        self._many = many

    def pin(self, holders: Iterable[H]) -> None:
        """Fixes their figures, which are about to change in the live sets."""
        self._few.update({holder: self.get(holder, 0) for holder in holders})

    def get(self, holder: H, default: Any = None) -> Any:
        if holder in self._few:
            return self._few[holder] or default
        for holders, blocks in self._many:
            if holder in holders:
                return blocks
        return default

    def __getitem__(self, holder: H) -> int:
        blocks: int = self.get(holder, 0)
        if not blocks:
            raise KeyError(holder)
        return blocks

    def __iter__(self) -> Iterator[H]:
        yield from sorted(filter(self._few.get, self._few), key=self._few.__getitem__, reverse=True)
        seen = set(self._few)
        for holders, _ in self._many:
            for holder in holders:
                if holder not in seen:
                    seen.add(holder)
                    yield holder

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return any(self._few.values()) or any(True for _ in self)
