"""What each kind of hardware in a pool can serve."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

import epp
from epp.experimental import LabelSelector, Screener, Steerer
from epp.plugins.models.holders import possible_holders
from epp.plugins.parsers.json_api import GENERATING
from epp.plugins.validators.features import USES, Feature


class Shape(epp.Params):
    prompt_tokens: PositiveInt
    output_tokens: NonNegativeInt


class Group(epp.Params):
    name: str = ""
    """For error messages."""
    selector: LabelSelector = Field(default_factory=LabelSelector)
    """The pods that these limits bind. Empty means all."""
    max_context: PositiveInt | None = None
    """The most tokens that a padded prompt and its output may have together."""
    pad_prompt_to: PositiveInt = 1
    """The prompt counts as the next multiple of this."""
    shapes: tuple[Shape, ...] = ()
    """Compiled shapes. One of them must fit both the prompt and the output."""
    unsupported: tuple[Feature, ...] = ()

    @model_validator(mode="after")
    def _padding_has_a_context(self) -> Self:
        if self.pad_prompt_to > 1 and self.max_context is None:
            raise ValueError("padPromptTo needs a maxContext")
        return self

    def length_fault(self, prompt: int, output: int) -> str:
        """What would fit, if this does not."""
        if self.shapes and not any(prompt <= s.prompt_tokens and output <= s.output_tokens for s in self.shapes):
            shapes = " or ".join(f"{s.prompt_tokens} prompt and {s.output_tokens} output tokens" for s in self.shapes)
            return f"the compiled shapes allow at most {shapes}"
        step = self.pad_prompt_to
        padded = -(-prompt // step) * step
        if self.max_context is None or padded + output <= self.max_context:
            return ""
        fits = []
        if padded < self.max_context:
            fits.append(f"{self.max_context - padded} output tokens")
        if (room := (self.max_context - output) // step * step) > 0:
            fits.append(f"a prompt of {room} tokens")
        padding = f", with the prompt padded to a multiple of {step}" if step > 1 else ""
        advice = f", so at most {' or '.join(fits)} would fit" if fits else ""
        return f"the context is {self.max_context} tokens{padding}{advice}"


@dataclass(frozen=True, slots=True)
class _Fault:
    group: Group
    message: str


class PlatformLimits(epp.Validator, Screener, Steerer):
    """Sends a request only to pods whose limits it fits, and answers 400 with what would fit if there are none.

    A prompt's length refuses a request only when it is exact. An estimate steers it.
    """

    type_name = "platform-limits"

    class Params(epp.Params):
        groups: tuple[Group, ...] = Field(min_length=1)
        """A pod must meet the limits of every group that selects it."""

    params: Params

    def setup(self) -> None:
        self._features = {feature for group in self.params.groups for feature in group.unsupported}
        self._used: epp.Slot[set[Feature]] = epp.Slot(lambda request: {f for f in self._features if USES[f](request)})

    def validate(self, request: epp.Request) -> None:
        if request.generates_text and _is_unreadable(request):
            raise epp.Reject("the body must be JSON, plain or in gzip, to be checked against the servers' limits", 415)
        if self.context.endpoints:
            self.screen(request, self.context.endpoints)
        # While the pool is empty, only the limits that will bind any pod are certain.
        elif faults := [fault for fault in self._faults(request) if fault.group.selector == LabelSelector()]:
            raise _refusal(faults)

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        faults = self._faults(request)
        if not faults:
            return endpoints
        holders = possible_holders(request, endpoints) or endpoints
        if all(_is_bound(endpoint, faults) for endpoint in holders):
            raise _refusal([fault for fault in faults if any(_is_bound(e, [fault]) for e in holders)])
        return [endpoint for endpoint in endpoints if not _is_bound(endpoint, faults)]

    def avoid(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Collection[epp.Endpoint]:
        if request.token_counts is not None or not request.prompt_tokens:
            return ()
        output = _output_tokens(request)
        tight = [group for group in self.params.groups if group.length_fault(request.prompt_tokens, output)]
        return [e for e in endpoints if any(group.selector.matches(e.labels) for group in tight)] if tight else ()

    def _faults(self, request: epp.Request) -> list[_Fault]:
        prompt, output, used = max(request.token_counts or (0,)), _output_tokens(request), self._used[request]
        faults = []
        for group in self.params.groups:
            if lacking := [feature for feature in group.unsupported if feature in used]:
                faults.append(_Fault(group, f"it must not use {' or '.join(lacking)}"))
            elif fits := group.length_fault(prompt, output):
                asked = [f"{prompt} prompt tokens"] * bool(prompt) + [f"{output} output tokens"] * bool(output)
                faults.append(_Fault(group, f"it needs {' and '.join(asked)}, but {fits}"))
        return faults


def _is_unreadable(request: epp.Request) -> bool:
    """The JSON parsers pass on a form, or an encoding that they do not know, unread."""
    wrapped = "content-encoding" in request.headers or request.headers.get("content-type", "").startswith("multipart/")
    return wrapped and request.protocol != "oip" and bool(request.body) and not request.raw_fields


def _output_tokens(request: epp.Request) -> int:
    """With no limit given, servers generate what there is room for, which must be something."""
    return int(request.operation in GENERATING) if request.max_tokens is None else request.max_tokens


def _is_bound(endpoint: epp.Endpoint, faults: Sequence[_Fault]) -> bool:
    return any(fault.group.selector.matches(endpoint.labels) for fault in faults)


def _refusal(faults: Sequence[_Fault]) -> epp.Reject:
    reasons = (f"on {fault.group.name} {fault.message}" if fault.group.name else fault.message for fault in faults)
    return epp.Reject(f"no server can take this request: {'; '.join(reasons)}")
