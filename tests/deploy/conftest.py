import pytest

from tests.harness import data
from tests.harness.kube import inference_crd

# The reference data has no CRD for these, so theirs take any spec.
OTHER_KINDS = [("monitoring.coreos.com/v1", "ServiceMonitor")]


@pytest.fixture(scope="session")
def gateway_crds(cluster):
    folder = data.reference("upstream/crds")
    others = [inference_crd(*kind) for kind in OTHER_KINDS]
    cluster.install_crds(folder / "gateway-api.yaml", *folder.glob("gateway.envoyproxy.io_*policies.yaml"), *others)
