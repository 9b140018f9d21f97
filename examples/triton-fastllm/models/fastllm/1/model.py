"""Runs the fastllm engine in Triton's Python backend.

Every prompt of a batch is started before any answer is read, so that the engine decodes them together.
"""

import asyncio
import os

import numpy as np
import triton_python_backend_utils as triton
from ftllm import llm


class TritonPythonModel:
    def initialize(self, settings):
        llm.set_device_map(os.environ.get("FASTLLM_DEVICE", "cpu"))
        llm.set_cpu_threads(int(os.environ.get("FASTLLM_THREADS", "4")))
        self.engine = llm.model(os.environ["FASTLLM_MODEL"])
        self.engine.warmup()  # Without it, the first prompt ends the process.

    async def execute(self, requests):
        """Returns one response for each request, in order. A request may have several rows."""
        batch_size = sum(len(column(request, "PROMPT")) for request in requests)
        return await asyncio.gather(*(self.respond(request, batch_size) for request in requests))

    async def respond(self, request, batch_size):
        """One caller's mistake does not fail the others in its batch."""
        prompts, limits = column(request, "PROMPT"), column(request, "RESPONSE_LIMIT")
        if min(limits) < 1:
            return refusal("RESPONSE_LIMIT must be at least 1")
        answers = await asyncio.gather(*map(self.generate, prompts, limits), return_exceptions=True)
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            return refusal(str(errors[0]))
        return triton.InferenceResponse(
            [
                triton.Tensor("RESPONSE", np.array([[answer.encode()] for answer in answers], dtype=object)),
                triton.Tensor("BATCH_SIZE", np.full((len(answers), 1), batch_size, dtype=np.int32)),
            ]
        )

    async def generate(self, prompt, limit):
        chat = [{"role": "user", "content": prompt.decode()}]
        handle = self.engine.launch_stream_response(chat, max_length=int(limit), top_k=1)
        await asyncio.sleep(0)  # The other prompts start here.
        return "".join([text async for text in self.engine.stream_response_handle_async(handle)])

    def finalize(self):
        self.engine.release_memory()


def column(request, name):
    return triton.get_input_tensor_by_name(request, name).as_numpy()[:, 0]


def refusal(message):
    return triton.InferenceResponse(error=triton.TritonError(message, triton.TritonError.INVALID_ARG))
