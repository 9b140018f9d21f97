"""The memory that requests may take in the picker, all together."""

from epp.api.errors import Reject, busy
from epp.api.limits import Limits

SMALL_BODY_BYTES = 64 * 1024


class Budget:
    """The bytes held in bodies, incomplete messages and unsent replies. The last eighth is kept for small requests."""

    def __init__(self, limits: Limits) -> None:
        self.body_limit = limits.body_bytes
        self.total_limit = limits.buffered_bytes
        self.used = 0

    def check_size(self, size: int) -> None:
        if size > self.body_limit:
            raise Reject(f"the request body is larger than the limit of {self.body_limit} bytes", 413)

    def check_room(self, amount: int, is_small: bool) -> None:
        if self.used + amount > (self.total_limit if is_small else self.total_limit * 7 // 8):
            raise busy("too many request bytes are waiting in the picker")

    def check_backlog(self, size: int) -> None:
        """Bounds the messages that gather behind a request while it is queued, or an earlier message is being read."""
        if size > self.body_limit + self.total_limit // 16:
            raise busy("this stream's messages come faster than the picker can check them")


class Claim:
    """One holder's share of the budget."""

    __slots__ = ("budget", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0

    def take(self, amount: int) -> None:
        """Adds bytes if there is room for them, and otherwise refuses the request."""
        self.budget.check_room(amount, self.size + amount <= SMALL_BODY_BYTES)
        self.budget.used += amount
        self.size += amount

    def add(self, amount: int) -> None:
        """Counts bytes that are held already, so that others are refused in their place. `amount` may be negative."""
        self.budget.used += amount
        self.size += amount

    def resize(self, size: int) -> None:
        self.budget.used += size - self.size
        self.size = size
