"""The shape of an EndpointPickerConfig, in today's spelling."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PrivateAttr, field_validator

from epp.api.errors import SetupError
from epp.api.plugin import Params
from epp.api.units import Duration, Quantity
from epp.yamlfiles.documents import Document
from epp.yamlfiles.tree import Location, Node

KIND = "EndpointPickerConfig"
API_VERSION = "llm-d.ai/v1alpha1"
EXTENSION_API_VERSION = "inference.networking.x-k8s.io/v1alpha1"


class PluginSpec(Params):
    type: str
    """A built-in type, `module:Class`, or a name from the `epp.plugins` entry point."""
    name: str = ""
    """What references call it; otherwise its type."""
    parameters: dict[str, Any] | None = None
    """As its type defines them."""


class Reference(Params):
    plugin_ref: str
    """A plugin's name."""


class ProfileMember(Reference):
    weight: float = 1.0
    """What a scorer's scores are multiplied by."""


class ProfileSpec(Params):
    name: str
    """What the profile handler calls it."""
    plugins: list[ProfileMember] = Field(default_factory=list)
    """Filters, in order, and scorers, and at most one picker."""


class BandSpec(Params):
    """0 and empty mean the default."""

    priority: int = 0
    max_bytes: Quantity = 0
    """Body bytes that may be queued in the band; 0 means 1G."""
    max_requests: Quantity = 0
    """Requests that may be queued in the band; 0 means 5000."""
    fairness_policy_ref: str = ""
    """Chooses between tenants; otherwise `global-strict-fairness-policy`."""
    ordering_policy_ref: str = ""
    """Orders one tenant's requests; otherwise `fcfs-ordering-policy`."""
    default_request_ttl: Duration | None = Field(default=None, alias="defaultRequestTTL")
    """Takes the place of `flowControl.defaultRequestTTL` while the pool has endpoints; `0s` is for ever."""


class FlowControlSpec(Params):
    saturation_detector: Reference | None = None
    """Otherwise `utilization-detector`. It also applies with the gate off."""
    max_bytes: Quantity = 0
    """Body bytes that may be queued in all; 0 means half of `--max-buffered-size`."""
    max_requests: Quantity = 0
    """Requests that may be queued in all; 0 leaves it to the bands."""
    default_request_ttl: Duration = Field(default=60.0, alias="defaultRequestTTL")
    """How long a request may be queued; `0s` is for ever."""
    no_endpoint_request_ttl: Duration | None = Field(default=None, alias="noEndpointRequestTTL")
    """The same while the pool is empty; otherwise `defaultRequestTTL`."""
    default_priority_band: BandSpec | None = None
    """For priorities that `priorityBands` does not list."""
    default_negative_priority_band: BandSpec | None = None
    """The same, for those below 0."""
    priority_bands: list[BandSpec] = Field(default_factory=list)
    """One for each priority that needs its own settings."""
    usage_limit_policy_plugin_ref: str = ""
    """Sets the saturation at which dispatch stops; otherwise `static-usage-limit-policy`."""
    enable_eviction: bool = False
    """Ends running requests with a priority below 0 when one that outranks them is waiting for room."""

    @field_validator("priority_bands")
    @classmethod
    def _one_band_for_each_priority(cls, bands: list[BandSpec]) -> list[BandSpec]:
        for priority, count in Counter(band.priority for band in bands).items():
            if count > 1:
                raise ValueError(f"{count} bands have priority {priority}")
        return bands


class RequestHandlerSpec(Params):
    parsers: list[Reference] = Field(default_factory=list)
    """Tried before the default parsers. `passthrough-parser` alone turns those off."""
    propagate_priority: bool = False
    """Writes each request's priority to its body, for the engine's scheduler; see `priority-propagator`."""


class SourceSpec(Reference):
    extractors: list[Reference] = Field(default_factory=list)


class CrossReplicaSpec(Params):
    syncer_plugin_ref: str = ""
    """A `redis-syncer` plugin. Declaring it in `plugins` is enough."""


class DataLayerSpec(Params):
    sources: list[SourceSpec] = Field(default_factory=list)
    """Pairs sources with their extractors. Declaring them in `plugins` is enough."""
    inject_defaults: bool = True
    """False leaves out the default sources and extractors."""
    discovery: Reference | None = None
    """A `file-discovery` plugin, to run without Kubernetes. `llm-d.ai/v1` writes it as `discovery.endpoints`."""
    cross_replica: CrossReplicaSpec = Field(default_factory=CrossReplicaSpec)


class PickerConfig(Params):
    api_version: Literal["llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"] = "llm-d.ai/v1alpha1"
    """`llm-d.ai/v1` loads too."""
    kind: Literal["EndpointPickerConfig"] = "EndpointPickerConfig"
    feature_gates: list[str] = Field(default_factory=list)
    """`flowControl` turns queueing on."""
    plugins: list[PluginSpec] = Field(default_factory=list)
    scheduling_profiles: list[ProfileSpec] = Field(default_factory=list)
    """Otherwise one, `default`, with every filter, scorer and picker in `plugins`."""
    request_handler: RequestHandlerSpec = Field(default_factory=RequestHandlerSpec)
    flow_control: FlowControlSpec = Field(default_factory=FlowControlSpec)
    data_layer: DataLayerSpec = Field(default_factory=DataLayerSpec)

    _document: Document | None = PrivateAttr(None)
    _folder: Path | None = PrivateAttr(None)
    _notices: list[str] = PrivateAttr(default_factory=list)

    def gate(self, name: str) -> bool:
        return name in self.feature_gates

    @property
    def document(self) -> Document:
        """The same values, with the lines that they came from."""
        return self._document or Document("", Node.of(self.model_dump(by_alias=True)))

    @property
    def folder(self) -> Path | None:
        """The file's folder, which may hold plugin modules."""
        return self._folder

    @property
    def notices(self) -> list[str]:
        """What the operator should know was passed over. Building the Director may add to them."""
        return list(dict.fromkeys(self._notices))

    def notice(self, node: Node, text: str) -> None:
        self._notices.append(self.document.describe(node, text))

    def fault(self, location: Location, cause: str) -> SetupError:
        """`location` is in YAML's spelling, as in `("flowControl", "priorityBands", 1)`."""
        return self.document.fault(location, cause)
