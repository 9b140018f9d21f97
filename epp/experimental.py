"""Plugin API that may still change between releases. The stable part is `epp` itself."""

from epp.api.attributes import get_attribute, set_attribute
from epp.api.diagnostics import SparseLog
from epp.api.endpoint import Counters, Health, ModelInfo, TensorSpec
from epp.api.engines import EngineTraits
from epp.api.errors import Answer, NotNow
from epp.api.experimental_roles import (
    Admitter,
    Background,
    Booked,
    Bookkeeper,
    FairnessPolicy,
    FlowHead,
    OrderingPolicy,
    Parser,
    PodWatcher,
    PoolObserver,
    Preparer,
    Prober,
    QueuedRequest,
    RequestHeaders,
    ResponseFilter,
    ResponseMetadata,
    ResponseStart,
    SaturationDetector,
    Screener,
    Shared,
    Steerer,
    UsageLimitPolicy,
)
from epp.api.forecast import Costs, Forecast, Forecaster, Shortlister, Speed
from epp.api.grpc_framing import GRPC_PREFIX
from epp.api.limits import Limits
from epp.api.metrics import Legacy
from epp.api.pausing import give_way
from epp.api.placement import Outcome, Placement, Stage
from epp.api.prefix_index import PrefixIndex, PrefixMatch
from epp.api.request import BYTES_PER_TOKEN, SequenceStep
from epp.api.selectors import LabelSelector
from epp.api.sources import DataSource, ReadsMetrics
from epp.api.tls import client_tls
from epp.api.units import Duration, Quantity

__all__ = [
    "BYTES_PER_TOKEN",
    "GRPC_PREFIX",
    "Admitter",
    "Answer",
    "Background",
    "Booked",
    "Bookkeeper",
    "Costs",
    "Counters",
    "DataSource",
    "Duration",
    "EngineTraits",
    "FairnessPolicy",
    "FlowHead",
    "Forecast",
    "Forecaster",
    "Health",
    "LabelSelector",
    "Legacy",
    "Limits",
    "ModelInfo",
    "NotNow",
    "OrderingPolicy",
    "Outcome",
    "Parser",
    "Placement",
    "PodWatcher",
    "PoolObserver",
    "PrefixIndex",
    "PrefixMatch",
    "Preparer",
    "Prober",
    "Quantity",
    "QueuedRequest",
    "ReadsMetrics",
    "RequestHeaders",
    "ResponseFilter",
    "ResponseMetadata",
    "ResponseStart",
    "SaturationDetector",
    "Screener",
    "SequenceStep",
    "Shared",
    "Shortlister",
    "SparseLog",
    "Speed",
    "Stage",
    "Steerer",
    "TensorSpec",
    "UsageLimitPolicy",
    "client_tls",
    "get_attribute",
    "give_way",
    "set_attribute",
]
