"""The base of every plugin."""

from __future__ import annotations

from abc import ABC
from typing import TYPE_CHECKING, Any, ClassVar, final

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

if TYPE_CHECKING:
    from epp.api.context import Context


class Params(BaseModel):
    """A plugin's `parameters`. YAML may spell `zone_label` as it is or as `zoneLabel`; unknown names are errors."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Plugin(ABC):  # noqa: B024 - the roles bring the abstract methods.
    """Inherit one or more roles, and declare a nested `Params` class to take parameters."""

    Params: ClassVar[type[Params]] = Params
    type_name: ClassVar[str] = ""
    """A built-in's name in YAML."""
    implicit: ClassVar[bool] = False
    """Marks a built-in that runs, with its defaults, even if the config does not name it."""
    protocols: ClassVar[tuple[str, ...]] = ()
    """Experimental: if set, hooks outside profiles run only for requests of these protocols."""
    needs_usage: bool = False
    """Experimental: if true, the picker keeps response bodies on and asks streams for usage, for `response.usage`."""

    @final
    def __init__(self, name: str, params: Any, context: Context) -> None:
        self.name = name
        self.params = params
        self.context = context
        self.setup()

    def setup(self) -> None:  # noqa: B027
        """Builds state and asks for other plugins. No I/O: `epp check` runs it too. Raise ValueError to refuse."""
