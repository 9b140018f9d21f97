"""How long a body that is made to be slow holds the event loop: python -m benchmarks.slow_bodies

Each goes through the real stream, parsers and validators, in 64 KiB chunks. `total` is its whole CPU time, which other
requests would wait if the reading could not pause, and `longest` is the most that they do wait. Each figure is the
least of several rounds.
"""

import argparse
import asyncio
import gzip
import time
from collections.abc import Iterator
from itertools import pairwise

from epp.extproc.messages import ProcessingRequest, ProcessingResponse
from epp.extproc.processor import Processor
from epp.plugins.parsers.protobuf import delimited
from tests.harness.inprocess import make_director

CHUNK_BYTES = 1 << 16
CHAT = {":path": "/v1/chat/completions"}
COMPLETION = {":path": "/v1/completions"}
INFER = {":path": "/v2/models/m/infer"}
GRPC = {":path": "/inference.GRPCInferenceService/ModelStreamInfer", "content-type": "application/grpc"}


def bodies(size: int) -> Iterator[tuple[str, dict[str, str], bytes]]:
    def many(item: bytes, between: bytes = b",") -> bytes:
        return between.join([item] * (size // len(item + between)))

    def tensor(data: bytes) -> bytes:
        return b'{"inputs":[{"name":"x","datatype":"BYTES","shape":[1],"data":[%b]}]}' % data

    def framed(message: bytes) -> bytes:
        return b"\0" + len(message).to_bytes(4) + message

    yield "An ordinary prompt", COMPLETION, b'{"prompt":"%b"}' % many(b"word", b" ")
    yield "Token ids", COMPLETION, b'{"prompt":[%b]}' % many(b"1")
    yield "One-token prompts", COMPLETION, b'{"prompt":[%b]}' % many(b"[1]      ")
    yield "Tiny messages", CHAT, b'{"messages":[%b]}' % many(b'{"a":[]}')
    yield "Tiny images", CHAT, b'{"messages":[{"content":[%b]}]}' % many(b'{"type":"image"}')
    yield "Deep arrays", CHAT, b'{"messages":[%b]}' % many(b"[" * 100 + b"]" * 100)
    yield "Escapes", CHAT, b'{"messages":[%b]}' % many(rb'["\\\""]')
    yield "NaN", CHAT, b'{"messages":[%b]}' % many(b"NaN")
    yield "Many keys", CHAT, b'{"messages":[],%b}' % many(rb'"\u0061":%b' % (b"1" * 64))
    yield "A gzip bomb", CHAT | {"content-encoding": "gzip"}, gzip.compress(b" " * 100 * size)
    yield "Objects as tensor data", INFER, tensor(many(b"{}      "))
    yield "Empty tensor rows", INFER, tensor(many(b'[""],[]'))
    yield "Many tensors", INFER, b'{"inputs":[%b]}' % many(b'{"name":"x","shape":[1],"data":[1]}'.ljust(600))
    yield "Tiny gRPC strings", GRPC, framed(delimited(5, delimited(5, many(delimited(8, b""), b""))))
    yield "Tiny gRPC fields", GRPC, framed(many(delimited(99, b"x" * 16), b""))
    yield "Tiny gRPC messages", GRPC, many(framed(delimited(1, b"m" * 32)), b"")


class Gateway:
    """Keeps the status of the answer, or 200 once the whole body has come back."""

    status = 0

    def send(self, reply: bytes) -> None:
        message = ProcessingResponse.FromString(reply)
        if message.HasField("immediate_response"):
            self.status = message.immediate_response.status.code
        elif message.request_body.response.body_mutation.streamed_response.end_of_stream:
            self.status = 200

    def finish(self) -> None:
        pass


def messages(headers: dict[str, str], body: bytes) -> Iterator[bytes]:
    first = ProcessingRequest()
    for name, value in headers.items():
        first.request_headers.headers.headers.add(key=name, raw_value=value.encode())
    yield first.SerializeToString()
    for start in range(0, len(body), CHUNK_BYTES):
        chunk = {"body": body[start : start + CHUNK_BYTES], "end_of_stream": start + CHUNK_BYTES >= len(body)}
        yield ProcessingRequest(request_body=chunk).SerializeToString()


async def measure(headers: dict[str, str], body: bytes) -> tuple[float, float, int]:
    gateway, unsent = Gateway(), list(messages(headers, body))[::-1]
    stream = Processor(make_director("plugins: [{type: marginal-cost-scorer}]")).open(gateway)
    times = [time.thread_time()]
    while not gateway.status:
        if unsent:
            stream.receive(unsent.pop())
            times.append(time.thread_time())
        await asyncio.sleep(0)
        times.append(time.thread_time())
    stream.closed()
    return times[-1] - times[0], max(after - before for before, after in pairwise(times)), gateway.status


async def main() -> None:
    options = argparse.ArgumentParser(prog="python -m benchmarks.slow_bodies")
    options.add_argument("--bytes", type=int, default=1_000_000)
    options.add_argument("--rounds", type=int, default=5)
    arguments = options.parse_args()
    print("| Body | Answer | Total | Longest |\n|---|---|---|---|")
    for name, headers, body in bodies(arguments.bytes):
        total, longest, status = map(
            min, zip(*[await measure(headers, body) for _ in range(arguments.rounds)], strict=True)
        )
        print(f"| {name} | {status} | {total * 1000:.0f} ms | {longest * 1000:.1f} ms |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
