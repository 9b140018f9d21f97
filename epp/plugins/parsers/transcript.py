"""Lays a conversation out as a chat template would, so that requests that render alike have the same bytes.

Chat, Responses and Anthropic's Messages all become: the tools, then each turn as its role and its text. What no
template prints (cache markers, ids, statuses) is left out, and whatever else we do not know is kept as sorted JSON.
Every mark is a byte that UTF-8 never uses, so no text can pass for structure.
"""

import re
from typing import Any, NamedTuple

import msgspec
import xxhash

from epp.experimental import BYTES_PER_TOKEN, give_way
from epp.plugins.parsers import values

MEDIA_TOKENS = 256
"""A guess at what one image, clip or file costs. Its length in base64 says nothing about that."""

_TURN, _THOUGHT, _CALL, _MEDIA, _OTHER = b"\xff", b"\xfe", b"\xfd", b"\xfc", b"\xfb"
_TURN_BYTES = 4 * BYTES_PER_TOKEN  # About what a template spends on each turn.
_TURNS = {role: (_TURN + role.encode()).ljust(_TURN_BYTES) for role in ("system", "user", "assistant", "tool")}
_TURNS_A_PAUSE = 256

_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPE = re.compile("(?:input_|computer_)?(image|screenshot|audio|video|file|document)(?:_url|_embeds)?")
_UNPRINTED = frozenset({"type", "id", "status", "cache_control", "annotations", "tool_call_id", "call_id", "phase"})
_LAID_OUT = _UNPRINTED | {"role", "content", "reasoning", "reasoning_content", "tool_calls"}
_BILLING_LINE = "x-anthropic-billing-header"

sorted_json = msgspec.json.Encoder(order="sorted").encode


class MediaPart(NamedTuple):
    kind: str
    """`image`, `video` and so on."""
    digest: str
    """Of its content, or of its URL."""


class Transcript:
    """`pieces`, joined, are the prompt. Values of the wrong shape are kept too: they are for the server to refuse."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.media: list[MediaPart] = []
        self._speaker: object = None
        """The role of the turn that is open."""
        self._has_text = False

    def tools(self, tools: Any) -> None:
        for tool in tools if isinstance(tools, list) else [tools]:
            if isinstance(tool, dict):
                tool = dict(tool["function"] if isinstance(tool.get("function"), dict) else tool)
                tool["parameters"] = tool.pop("input_schema", None) or tool.get("parameters")
                if tool.get("type") not in (None, "function", "custom"):
                    tool["built_in"] = tool["type"]
                tool = _printed(tool, _UNPRINTED)
            self._other(tool)

    def instructions(self, content: Any) -> None:
        self._turn("system", content)

    def system(self, content: Any) -> None:
        """Anthropic's. Coding agents open it with a line that changes on every call, and that engines leave out."""
        if isinstance(content, list) and all(map(_is_text, content)):
            content = "".join([part["text"] for part in content if not part["text"].startswith(_BILLING_LINE)])
        if content:
            self._turn("system", content)

    def messages(self, messages: Any) -> None:
        if not isinstance(messages, list):
            self._turn("user", messages)
            return
        add = self.pieces.append
        for start in range(0, len(messages), _TURNS_A_PAUSE):
            for message in messages[start : start + _TURNS_A_PAUSE]:
                try:  # Most turns are a role and one text, which need none of the calls below.
                    text, role = message["content"], message["role"]
                    if type(text) is list and len(text) == 1 and text[0]["type"] == "text":
                        text = text[0]["text"]
                    turn = _TURNS[role] if type(text) is str and len(message) == 2 else None
                except (LookupError, TypeError):
                    turn = None
                if turn is None or self._speaker is _THOUGHT:
                    self._item(message)
                else:
                    add(turn)
                    add(text.encode())
                    self._speaker, self._has_text = role, True
            give_way(min(_TURNS_A_PAUSE, len(messages) - start) * 2)

    def _item(self, item: Any) -> None:
        """A message, or one of the Responses API's other items."""
        give_way(8)
        kind = item.get("type") if isinstance(item, dict) else ""
        if kind in (None, "message"):
            self._message(item)
        elif kind == "function_call":
            self._call(item.get("name"), item.get("arguments"))
        elif kind == "reasoning":
            self._open("assistant")
            parts = item.get("content") or item.get("summary")
            for part in parts if isinstance(parts, list) else ():
                self._thought(part.get("text") if isinstance(part, dict) else part)
            self._speaker = _THOUGHT  # The answer is the next item, in the same turn.
        elif isinstance(kind, str) and kind.endswith("_call_output"):
            self._turn("tool", item.get("output"))
        else:
            self._part("user", item)

    def _message(self, message: dict[str, Any]) -> None:
        role, start = message.get("role"), len(self.pieces)
        if self._speaker is not _THOUGHT:
            self._speaker = None
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            self._resume(role)
            self._thought(thought)
        self._content(role, message.get("content"))
        calls = message.get("tool_calls") or []
        for call in calls if isinstance(calls, list) else [calls]:
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                self._call(function.get("name"), function.get("arguments"))
            else:
                self._other(call)
        if len(self.pieces) == start:
            self._resume(role)
        if rest := _printed(message, _LAID_OUT):
            self._other(rest)

    def _turn(self, role: str, content: Any) -> None:
        self._open(role)
        self._content(role, content)

    def _content(self, role: Any, content: Any) -> None:
        if content is not None:
            for part in content if isinstance(content, list) else [content]:
                self._part(role, part)

    def _part(self, role: Any, part: Any) -> None:
        give_way(4)
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_result" and role != "tool":
            self._turn("tool", part.get("content"))
            return
        self._resume(role)
        text = part.get("text") if kind in _TEXT_TYPES else part
        if isinstance(text, str):
            self.pieces.append(b"\n" + text.encode() if self._has_text else text.encode())
            self._has_text = True
        elif kind == "tool_use":
            self._call(part.get("name"), part.get("input"))
        elif kind == "thinking":
            self._thought(part.get("thinking"))
        elif isinstance(kind, str) and (media := _MEDIA_TYPE.fullmatch(kind)):
            self._media("image" if media[1] == "screenshot" else media[1], part)
        else:
            self._other({**part, "cache_control": None} if isinstance(part, dict) else part)

    def _open(self, role: Any) -> None:
        known = _TURNS.get(role) if isinstance(role, str) else None
        self.pieces.append(known or (_TURN + sorted_json(role)).ljust(_TURN_BYTES))
        self._speaker, self._has_text = role, False

    def _resume(self, role: Any) -> None:
        if self._speaker is _THOUGHT and role == "assistant":
            self._speaker = role
        elif self._speaker is None or self._speaker != role:
            self._open(role)

    def _thought(self, text: Any) -> None:
        self.pieces += _THOUGHT, text.encode() if isinstance(text, str) else sorted_json(text), _THOUGHT

    def _call(self, name: Any, arguments: Any) -> None:
        """Engines decode the arguments that come as text, and print them again."""
        self._resume("assistant")
        if isinstance(arguments, str):
            arguments = values.build(arguments.encode(), otherwise=arguments)
        self.pieces += _CALL, sorted_json([name, arguments])
        give_way(8)

    def _media(self, kind: str, part: dict[str, Any]) -> None:
        """A stand-in, as long as its tokens and as unique as its content."""
        digest = xxhash.xxh3_64_hexdigest(sorted_json(_media_source(part)))
        self.pieces.append((_MEDIA + digest.encode()).ljust(MEDIA_TOKENS * BYTES_PER_TOKEN))
        self.media.append(MediaPart(kind, digest))

    def _other(self, value: Any) -> None:
        self.pieces += _OTHER, sorted_json(value)
        give_way(4)


def _printed(fields: dict[str, Any], left_out: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in left_out and value not in (None, [], "")}


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _media_source(part: dict[str, Any]) -> Any:
    """A picture's URL, however the API wraps it. For other media, the part itself."""
    match part.get("image_url") or part.get("source"):
        case str(url) | {"url": str(url)}:
            return url
        case {"media_type": str(media_type), "data": str(data)}:
            return f"data:{media_type};base64,{data}"
    return _printed(part, _UNPRINTED)
