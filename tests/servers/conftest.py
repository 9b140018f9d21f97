import contextlib
from types import SimpleNamespace

import pytest

from tests.harness.picker import TRANSPORTS
from tests.harness.servers import MLServer, TorchServe, Triton
from tests.servers.gateway import Gateway


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Started once. A test that loads a model unloads it again."""
    folder = tmp_path_factory.mktemp("servers")
    with contextlib.ExitStack() as stack:
        started = {
            "torchserve": stack.enter_context(TorchServe(folder)),
            "mlserver": stack.enter_context(MLServer(folder)),
            "triton": stack.enter_context(Triton(folder, models=("text", "counter"))),
            "other_triton": stack.enter_context(Triton(folder, models=("counter",))),
        }
        yield SimpleNamespace(**started, all=[server.wait_ready() for server in started.values()])


@pytest.fixture(scope="session", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def gateway_for(servers, transport, tmp_path_factory):
    """The gateway that a client uses. Both have the default config, and one pool of all the servers."""
    folder = tmp_path_factory.mktemp("gateways")
    with (
        Gateway(folder, servers.all, transport=transport) as rest,
        Gateway(folder, servers.all, transport=transport, grpc=True) as grpc,
    ):
        yield lambda client: grpc if client == "stub" or client.endswith("grpc") else rest


@pytest.fixture
def send(gateway_for):
    return lambda client, *args, **kwargs: gateway_for(client).send(client, *args, **kwargs)
