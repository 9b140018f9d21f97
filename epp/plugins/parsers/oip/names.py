"""Gives the client its model name back, in responses where the name cannot simply be replaced throughout."""

import json
import re

import epp
from epp.plugins.parsers import protobuf
from epp.plugins.parsers.grpc_messages import PREFIX_BYTES
from epp.plugins.parsers.oip.rest import HEAD_LENGTH

_SEARCHED_BYTES = 4096
_MAX_WRAPPER_BYTES = 6


class LeadingNameRestorer:
    """Replaces the name once, near the start of a JSON response: later it may be a tensor's name, or binary data."""

    def __init__(self, request: epp.Request, response: epp.Response, key: str) -> None:
        targets = [
            json.dumps(request.target_model, ensure_ascii=ascii_only).encode(errors="replace")
            for ascii_only in (False, True)
        ]
        self._pattern = re.compile(b'"%b"\\s*:\\s*(%b)' % (key.encode(), b"|".join(map(re.escape, targets))))
        self._name = json.dumps(request.model).encode()
        self._held: bytes | None = b""
        self._searched = _SEARCHED_BYTES
        self._growth: int | None = None
        stated = response.headers.get(HEAD_LENGTH, "")
        if stated.isdecimal() and len(stated) < 20:
            # The header leaves before the body is seen, so spaces make the JSON grow by just what it promises.
            self._searched = min(_SEARCHED_BYTES, int(stated))
            self._growth = max(0, len(self._name) - len(targets[0])) if self._searched else 0
            response.set_header(HEAD_LENGTH, str(int(stated) + self._growth))

    def feed(self, chunk: bytes, last: bool) -> bytes:
        if self._held is None:
            return chunk
        data = self._held + chunk
        match = self._pattern.search(data, 0, self._searched)
        if match is None and not last and len(data) < self._searched:
            self._held = data
            return b""
        self._held = None
        (start, stop), name = (match.span(1), self._name) if match else ((0, 0), b"")
        if self._growth is not None:
            name = name.ljust(stop - start + self._growth)
        return data[:start] + name + data[stop:]


class GrpcNameRestorer:
    """Holds only the first bytes of each message: servers write fields in order, and the name is the first."""

    def __init__(self, request: epp.Request) -> None:
        self._target = protobuf.delimited(1, request.target_model.encode(errors="replace"))
        self._name = protobuf.delimited(1, request.model.encode(errors="replace"))
        self._held = b""
        self._passing = 0

    def feed(self, chunk: bytes, last: bool) -> bytes:
        data, position, pieces = self._held + chunk, 0, []
        while position < len(data):
            if self._passing:
                piece = data[position : position + self._passing]
                pieces.append(piece)
                position += len(piece)
                self._passing -= len(piece)
                continue
            start = position + PREFIX_BYTES
            length = int.from_bytes(data[position + 1 : start])
            stop = start + min(length, _MAX_WRAPPER_BYTES + len(self._target))
            if stop > len(data):
                break
            opening = data[start:stop] if data[position] else self._restored(data[start:stop])
            self._passing = length - (stop - start)
            pieces += data[position : position + 1], (len(opening) + self._passing).to_bytes(4), opening
            position = stop
        self._held = b"" if last else data[position:]
        return b"".join([*pieces, data[position:]] if last else pieces)

    def _restored(self, opening: bytes) -> bytes:
        if opening.startswith(self._target):
            return self._name + opening[len(self._target) :]
        # Triton wraps a streamed answer, a model's config and its statistics in one more message.
        wrapper = re.match(rb"[\x0a\x12][\x80-\xff]{0,4}[\x00-\x7f]", opening)
        if wrapper is None or not opening.startswith(self._target, wrapper.end()):
            return opening
        rest = protobuf.read_varint(opening, 1, wrapper.end())[0] - len(self._target)
        if rest < 0:
            return opening
        after = opening[wrapper.end() + len(self._target) :]
        return opening[:1] + protobuf.varint(len(self._name) + rest) + self._name + after
