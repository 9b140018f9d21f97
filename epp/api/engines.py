"""How model servers differ in what they accept and do. Plugins ask for a trait, and never compare engines' names."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineTraits:
    """What routing has to know about one kind of model server. An unknown engine has the defaults."""

    serves_tensors: bool = False
    """It is an Open Inference Protocol server, and so a last resort for a text API's request that it does not list."""
    torchserve_api: bool = False
    """It has TorchServe's own routes, and serves the Open Inference Protocol under TorchServe's gRPC service name."""
    batches_by_request: bool = False
    """Its batch size counts requests, however many rows each has."""
    model_config: bool = True
    """It may serve Triton's `/v2/models/NAME/config`, which tells a model's batching and optional inputs."""
    binary_tensors: bool = True
    """It takes the Open Inference Protocol's binary tensor extension over REST."""
    raw_contents: bool = True
    """It takes `raw_input_contents` over gRPC."""
    highest_priority_first: bool = False
    """Its scheduler runs the request whose `priority` is highest first, where vLLM's runs the lowest."""


ORDINARY = EngineTraits()

TRAITS: Mapping[str, EngineTraits] = {
    "mlserver": EngineTraits(serves_tensors=True, batches_by_request=True, model_config=False, binary_tensors=False),
    "sglang": EngineTraits(highest_priority_first=True),
    "triton": EngineTraits(serves_tensors=True),
    "torchserve": EngineTraits(
        serves_tensors=True, torchserve_api=True, batches_by_request=True, binary_tensors=False, raw_contents=False
    ),
}
