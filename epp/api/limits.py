"""Bounds on what clients, servers and files can make the picker hold or do."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    body_bytes: int = 64 * MIB
    inflated_bytes: int = 64 * MIB
    json_depth: int = 128
    buffered_bytes: int = 1024 * MIB
    body_seconds: float = 120.0
    streams: int = 50_000
    metrics_page_bytes: int = 8 * MIB
    file_bytes: int = 8 * MIB
    yaml_nodes: int = 200_000
    model_management: bool = True
    """Whether clients may load and unload models."""
