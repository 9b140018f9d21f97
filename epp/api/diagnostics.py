"""Logging that neither floods the log nor quotes a client."""

import builtins
import dis
import logging
import re
import traceback
from collections import Counter
from types import FrameType

from epp.api.errors import BadResult

_QUOTED = re.compile(r"'([^']*)'")
_MADE_OF_NAMES = (ArithmeticError, AttributeError, IndexError, NameError, TypeError)
"""When the interpreter raises one of these, whatever the message takes from the program is in quotes."""


class SparseLog:
    """A log for what may happen on every request. Messages must be constants, and `facts` are logged as fields."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._counts: Counter[tuple[str, object]] = Counter()

    def warn_once(self, message: str, about: object = None, /, **facts: object) -> None:
        """Logs each message once for each value of `about`."""
        if self._count(message, about) == 1:
            self._log.warning(message, extra=facts)

    def log(self, level: int, message: str, about: object = None, /, **facts: object) -> None:
        """Logs the 1st, 2nd, 4th, 8th occurrence and so on."""
        if self._count(message, about).bit_count() == 1:
            self._log.log(level, message, extra=facts)

    def _count(self, message: str, about: object) -> int:
        self._counts[message, about] += 1
        return self._counts[message, about]


def describe_error(error: BaseException) -> dict[str, str]:
    """What failed and where. The exception's message is included only if it cannot hold a client's text."""
    if isinstance(error, BadResult):
        text = str(error)
    else:
        text = type(error).__name__ + (f": {error}" if _has_safe_message(error) else "")
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    stack = (f"{frame.f_code.co_filename}:{line} {frame.f_code.co_name}" for frame, line in frames)
    return {"error": text, "stack": " < ".join(stack)}


def drop_frames(error: BaseException | None) -> None:
    """An error's frames may hold it, in a cycle that only a full garbage collection would free."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _has_safe_message(error: BaseException) -> bool:
    """True if the message is a literal of the code that raised it, or the interpreter's words about that code."""
    innermost = error.__traceback__
    if innermost is None or len(error.args) != 1 or type(message := error.args[0]) is not str:
        return False
    while innermost.tb_next is not None:
        innermost = innermost.tb_next
    frame = innermost.tb_frame
    if message in frame.f_code.co_consts:
        return type(error).__str__ in (BaseException.__str__, KeyError.__str__)
    # Code that is called may put anything in a message, and only the interpreter's own operations are known not to.
    operation = dis.opname[frame.f_code.co_code[innermost.tb_lasti]]
    if not isinstance(error, _MADE_OF_NAMES) or any(word in operation for word in ("RAISE", "CALL", "CACHE")):
        return False
    return message.count("'") % 2 == 0 and _names_in(frame).issuperset(_QUOTED.findall(message))


def _names_in(frame: FrameType) -> set[str]:
    code = frame.f_code
    types = {type(value).__name__ for value in (None, *frame.f_locals.values())}
    return {*code.co_names, *code.co_varnames, *vars(builtins), *types, "<", "<=", ">", ">="}
