"""How a simulated server words an answer, whole or streamed, in each text API."""

import json
import time
from abc import ABC, abstractmethod
from itertools import count
from typing import Any, ClassVar
from uuid import uuid4

from epp.simulation.engine import Job


class Answer(ABC):
    prompt_fields: ClassVar[tuple[str, ...]]
    """In the order of the prompt. The last is required."""

    def __init__(self, request: dict[str, Any], model: str, job: Job) -> None:
        self._request, self._job = request, job
        self._head = {"id": f"simulated-{uuid4().hex}", "model": model}
        self._created, self._numbers = int(time.time()), count()

    @abstractmethod
    def whole(self, text: str) -> dict[str, Any]: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def piece(self, text: str) -> bytes: ...

    @abstractmethod
    def closing(self, text: str) -> bytes:
        """`text` is all that was streamed."""


class Completion(Answer):
    prompt_fields: ClassVar[tuple[str, ...]] = ("prompt",)
    _kinds = ("text_completion", "text_completion")

    def whole(self, text: str) -> dict[str, Any]:
        return self._build(self._kinds[0], self._choice("message", text, "length")) | self._usage()

    def piece(self, text: str, finish_reason: str | None = None) -> bytes:
        return _data(self._build(self._kinds[1], self._choice("delta", text, finish_reason)))

    def closing(self, text: str) -> bytes:
        options = self._request.get("stream_options")
        wants_usage = isinstance(options, dict) and options.get("include_usage")
        usage = _data(self._build(self._kinds[1]) | self._usage()) if wants_usage else b""
        return self.piece("", "length") + usage + b"data: [DONE]\n\n"

    def _build(self, kind: str, *choices: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "created": self._created, "object": kind, "choices": choices}

    def _choice(self, key: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        return {"index": 0, "finish_reason": finish_reason, "text": text}

    def _usage(self) -> dict[str, Any]:
        job = self._job
        counts = {"prompt_tokens": job.prompt_tokens, "completion_tokens": job.output_tokens}
        details = {"prompt_tokens_details": {"cached_tokens": job.cached_tokens}}
        return {"usage": {**counts, "total_tokens": sum(counts.values()), **details}}


class Chat(Completion):
    prompt_fields = ("messages",)
    _kinds = ("chat.completion", "chat.completion.chunk")

    def _choice(self, key: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        return {"index": 0, "finish_reason": finish_reason, key: {"role": "assistant", "content": text}}


class Response(Answer):
    """OpenAI's Responses API."""

    prompt_fields = ("instructions", "input")
    _PLACE: ClassVar[dict[str, Any]] = {"item_id": "message", "output_index": 0, "content_index": 0}

    def whole(self, text: str) -> dict[str, Any]:
        job = self._job
        counts = {"input_tokens": job.prompt_tokens, "output_tokens": job.output_tokens}
        usage = {
            **counts,
            "total_tokens": sum(counts.values()),
            "input_tokens_details": {"cached_tokens": job.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return self._build("completed", [self._message("completed", self._part(text))]) | {"usage": usage}

    def opening(self) -> bytes:
        return (
            self._event("created", response=self._build("in_progress", []))
            + self._event("output_item.added", output_index=0, item=self._message("in_progress"))
            + self._event("content_part.added", **self._PLACE, part=self._part(""))
        )

    def piece(self, text: str) -> bytes:
        return self._event("output_text.delta", **self._PLACE, delta=text, logprobs=[])

    def closing(self, text: str) -> bytes:
        return (
            self._event("output_text.done", **self._PLACE, text=text, logprobs=[])
            + self._event("content_part.done", **self._PLACE, part=self._part(text))
            + self._event("output_item.done", output_index=0, item=self._message("completed", self._part(text)))
            + self._event("completed", response=self.whole(text))
        )

    def _build(self, status: str, output: list[Any]) -> dict[str, Any]:
        return {**self._head, "object": "response", "created_at": self._created, "status": status, "output": output}

    def _message(self, status: str, *parts: dict[str, Any]) -> dict[str, Any]:
        return {"id": "message", "type": "message", "role": "assistant", "status": status, "content": parts}

    def _part(self, text: str) -> dict[str, Any]:
        return {"type": "output_text", "text": text, "annotations": []}

    def _event(self, kind: str, **fields: Any) -> bytes:
        return _named(f"response.{kind}", sequence_number=next(self._numbers), **fields)


class Message(Answer):
    """Anthropic's Messages API."""

    prompt_fields = ("system", "messages")

    def whole(self, text: str) -> dict[str, Any]:
        return self._build([{"type": "text", "text": text}], "max_tokens", self._job.output_tokens)

    def opening(self) -> bytes:
        start = _named("message_start", message=self._build([], None, 0))
        return start + _named("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def piece(self, text: str) -> bytes:
        return _named("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self, text: str) -> bytes:
        end = _named("message_delta", delta={"stop_reason": "max_tokens"}, usage=self.whole(text)["usage"])
        return _named("content_block_stop", index=0) + end + _named("message_stop")

    def _build(self, content: list[Any], stop_reason: str | None, output_tokens: int) -> dict[str, Any]:
        cached = self._job.cached_tokens
        read = {"input_tokens": self._job.prompt_tokens - cached, "cache_read_input_tokens": cached}
        message = {"type": "message", "role": "assistant", "content": content, "stop_reason": stop_reason}
        return {**self._head, **message, "usage": {**read, "output_tokens": output_tokens}}


def _data(event: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()


def _named(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})
