"""The pod labels that say where a server's APIs are."""

from epp.api.endpoint import Endpoint
from epp.datalayer.scraping.errors import ScrapeError

METRICS_PORT_LABEL = "inference-epp/metrics-port"
HTTP_PORT_LABEL = "inference-epp/http-port"
MANAGEMENT_PORT_LABEL = "inference-epp/management-port"


def labelled_port(endpoint: Endpoint, label: str) -> int:
    """The port that a label gives, or 0 without the label."""
    text = endpoint.labels.get(label, "")
    if text and not (text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536):
        raise ScrapeError(f"the label {label} is not a port")
    return int(text or 0)
