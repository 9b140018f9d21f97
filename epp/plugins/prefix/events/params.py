"""llm-d's parameters for its precise index, in every release's spelling, and three of our own."""

from typing import Any, Literal

from pydantic import Field

import epp
from epp.experimental import Duration


class PodDiscovery(epp.Params):
    socket_port: int = Field(default=5557, gt=0, lt=65536)
    """The port that each engine publishes on. Its data-parallel rank is added."""
    replay_socket_port: int = Field(default=0, ge=0, lt=65536)
    """The port of its replay socket, or 0 if it has none."""
    pod_label_selector: str = ""
    """Unused: the pool's endpoints are followed."""
    pod_namespace: str = ""
    """Unused."""


class KvEvents(epp.Params):
    zmq_endpoint: str = Field(default="", pattern=r"^$|^tcp://.+:\d{1,5}$")
    """An address to listen on, such as `tcp://*:5557`, for engines that connect to the picker."""
    discover_pods: bool = True
    """Connect to each endpoint."""
    pod_discovery_config: PodDiscovery = Field(default_factory=PodDiscovery)
    topic_filter: str = ""
    """Take only the topics that start with this."""
    data_parallel_ranks: int = Field(default=1, gt=0, le=64)
    """The ranks behind each endpoint, which publish on consecutive ports."""
    engine_type: Literal["vllm", "sglang"] = "vllm"
    """Unused: both are understood."""
    concurrency: int = 0
    """Unused."""


class Backend(epp.Params):
    name: str
    weight: float = Field(ge=0)


class InMemory(epp.Params):
    size: int = Field(default=10**8, gt=0)
    """The most blocks to remember, shared among the endpoints. Each tier of one has 500,000 at most."""
    pod_cache_size: int = 0
    """Unused: every holder is remembered."""


class BlockIndex(epp.Params):
    in_memory_config: InMemory = Field(default_factory=InMemory)
    cost_aware_memory_config: Any = None
    """Ignored, with a warning."""
    redis_config: Any = None
    """Ignored, with a warning: each replica hears every engine."""
    valkey_config: Any = None
    """Ignored, with a warning."""
    enable_metrics: bool = True
    """Unused: they are always on."""
    metrics_logging_interval: Any = None
    """Unused."""
    max_prefix_blocks_to_match: int = 0
    """Unused."""


class Indexer(epp.Params):
    kv_cache_backend_configs: tuple[Backend, ...] = (Backend(name="gpu", weight=1), Backend(name="cpu", weight=0.8))
    """What a block is worth in each tier. One that is not listed weighs 1."""
    kv_block_index_config: BlockIndex = Field(default_factory=BlockIndex)
    token_processor_config: Any = None
    """Unused."""
    tokenizers_pool_config: Any = None
    """Ignored, with a warning: tokens come from `token-producer`, and tags need none."""
    prefix_store_config: Any = None
    """Unused."""


class PreciseParams(epp.Params):
    kv_events_config: KvEvents = Field(default_factory=KvEvents)
    indexer_config: Indexer = Field(default_factory=Indexer)
    token_processor_config: Any = None
    """Unused: the block size is read from the events, and the engines' hashes are never recomputed."""
    speculative_indexing: bool = True
    """Credit an endpoint with a prompt from when it is sent, before its events come."""
    speculative_ttl: Duration = Field(default=2.0, ge=0, alias="speculativeTTL")
    """How long that credit may outlast the request."""
    keys: Literal["auto", "tokens", "tags"] = "auto"
    """`auto` keys on tokens while most requests have ids, from the client or a render server, and otherwise on tags."""
    tag_secret_variable: str = "EPP_TAG_SECRET"
    """The environment variable with the secret that signs tags. Replicas agree only if they share it."""

    def ignored(self) -> list[str]:
        """The settings that ask for something that is not done."""
        index = self.indexer_config.kv_block_index_config
        settings = {
            "tokenizersPoolConfig": self.indexer_config.tokenizers_pool_config,
            "costAwareMemoryConfig": index.cost_aware_memory_config,
            "redisConfig": index.redis_config,
            "valkeyConfig": index.valkey_config,
        }
        return [name for name, value in settings.items() if value]
