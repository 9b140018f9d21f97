"""Messages of vLLM's and Vertex AI's gRPC services."""

from pathlib import Path

from tests.harness.oip import compile_proto

VLLM = "vllm.grpc.engine.VllmEngine"
VERTEX = "google.cloud.aiplatform.v1beta1.PredictionService"

_classes = compile_proto(Path(__file__).with_suffix(".proto"))
GenerateRequest, GenerateResponse, EmbedResponse, HttpBody, PredictRequest = (
    _classes[f"generation.{name}"]
    for name in ("GenerateRequest", "GenerateResponse", "EmbedResponse", "HttpBody", "PredictRequest")
)
