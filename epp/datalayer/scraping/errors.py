"""The ways in which a read fails. Messages go to the log, so they never quote what a server sent."""


class ScrapeError(Exception):
    """The server did not give what was asked for."""


class Unreachable(ScrapeError):
    """No connection, or no answer in time."""


class NoConnection(Unreachable):
    """A port refused the connection, or never accepted it."""

    def __init__(self, port: int) -> None:
        super().__init__(f"cannot connect to port {port}")
        self.port = port


class Unavailable(ScrapeError):
    """The server answers that it cannot just now, as one does while it loads its model."""


class Absent(ScrapeError):
    """The server answers, and has no such page."""


class Unreadable(ScrapeError):
    """The page came, and made no sense."""
