"""Engines of the user's own, described in a small YAML file."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.api.plugin import Params
from epp.api.units import Duration, Quantity
from epp.simulation.engine import EngineSpec
from epp.yamlfiles.documents import read_documents


class EngineFile(Params):
    """An `EngineSpec`, in the units that people write."""

    version: Literal[1] = 1
    step: Annotated[Duration, Field(gt=0)]
    prefill_token: Duration
    context_token: Duration = 0.0
    decoding_request: Duration = 0.0
    attention: Duration = 0.0
    kv_tokens: Annotated[Quantity, Field(gt=0)]
    chunk_tokens: Annotated[Quantity, Field(gt=0)] = 8192
    slots: int = Field(1024, gt=0)
    overlaps: bool = False
    noise: float = Field(0.0, ge=0, le=1)
    preempts: bool = False
    prefill_stalls: bool = True
    counts_steps: bool = True

    def spec(self) -> EngineSpec:
        times = ("step", "prefill_token", "context_token", "decoding_request", "attention")
        names = {"slots": "max_running"} | {name: f"{name}_seconds" for name in times}
        return EngineSpec(**{names.get(name, name): value for name, value in self if name != "version"})


def read_engines(path: Path) -> list[EngineSpec]:
    """One for each document in the file."""
    documents = read_documents(path, Limits())
    if not documents:
        raise SetupError(f"{path} is empty; an engine needs step, prefillToken and kvTokens")
    return [document.validate(EngineFile).spec() for document in documents]
