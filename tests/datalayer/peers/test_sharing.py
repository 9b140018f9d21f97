"""Real Directors, sharing through a real Valkey."""

import asyncio
import contextlib
import logging
import os
import random
import signal
import sys

import msgspec
import pytest

from epp.api.errors import SetupError
from epp.datalayer.peers import load, messages, sharing, store, topic
from epp.datalayer.peers.sharing import Sharing
from epp.datalayer.peers.store import Store
from epp.experimental import Shared
from epp.plugins.policy.model import FleetModel
from tests.harness.inprocess import make_director, make_endpoints, open_exchange, route
from tests.harness.prefixes import held
from tests.harness.processes import eventually, free_port
from tests.harness.relay import Relay
from tests.harness.valkey import Valkey, write_certificate

CONFIG = "plugins: [{type: prefix-cache-scorer}]"
NOTES = messages.key("default", "pool", "plugin:notes")
COUNTS = messages.key("default", "pool", "in-flight")
PASSWORD, ESCAPED = "s3cret/p@ss#word", "s3cret%2Fp%40ss%23word"


class Notes(Shared):
    def setup(self):
        self.unsent, self.heard = [], []

    def take_updates(self):
        updates, self.unsent = self.unsent, []
        return updates

    def apply_updates(self, updates, endpoints):
        self.heard += [note for (note,) in updates]


class Replica:
    """Its clock stands still until a test moves it, so nothing expires just because the machine is busy."""

    def __init__(self, url, pool="pool", endpoints=8, config=CONFIG):
        self.time = 0.0
        self.director = make_director(config, endpoints, now=lambda: self.time)
        self.pool, context = self.director.pool, self.director.context
        self.pool.name = pool
        context.random.seed(id(self))
        self.notes = Notes("notes", None, context)
        self.sharing = Sharing(url, self.pool, [*self.director.plugins.shared, self.notes], context)
        self.task = asyncio.create_task(self.sharing.run())

    def send(self, seed):
        prompt = random.Random(seed).randbytes(1000).hex()
        exchange = route(self.director, {"model": "m", "prompt": prompt})
        self.director.responses.headers(exchange, {":status": "200"}, bodies_on=False)
        return exchange

    def say(self, *notes):
        self.notes.unsent += [[note] for note in notes]
        self.sharing.wake()

    def gauge(self, name):
        return sum(value for _, value in self.director.context.metrics.read(name))

    def dropped(self, direction):
        return self.director.context.metrics.counters["epp_peer_messages_dropped_total"][direction,].value

    @property
    def in_flight(self):
        return sum(endpoint.in_flight for endpoint in self.pool.endpoints)

    async def stop(self):
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.task


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(sharing, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(sharing, "HEARTBEAT_SECONDS", 0.1)


@pytest.fixture
def server(tmp_path):
    with Valkey(tmp_path) as server:
        yield server


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as exits:

        async def start(url, wait=True, **more):
            replica = Replica(url, **more)
            exits.push_async_callback(replica.stop)
            if wait:
                await eventually(lambda: replica.gauge("epp_state_store_up"), "the store")
            return replica

        yield start


async def test_prefixes_reach_running_replicas_and_later_ones(server, start):
    first, second = await start(server.url), await start(server.url)
    homes = [first.send(seed).response.endpoint.address for seed in range(20)]
    await eventually(
        lambda: second.gauge("llm_d_epp_prefix_indexer_size") == first.gauge("llm_d_epp_prefix_indexer_size")
    )
    await first.stop()
    await second.stop()

    later = await start(server.url)
    await eventually(
        lambda: later.gauge("llm_d_epp_prefix_indexer_size") == first.gauge("llm_d_epp_prefix_indexer_size")
    )
    assert len(set(homes)) > 1
    for replica in (second, later):
        assert [replica.send(seed).response.endpoint.address for seed in range(20)] == homes
    assert later.in_flight == 20, "the counts of replicas that have gone are not history"


async def test_bookings_reach_running_replicas_and_are_not_history(server, start):
    config = "plugins: [{type: marginal-cost-scorer}]"

    def booked(replica):
        (model,) = (plugin for plugin in replica.director.plugins.all if isinstance(plugin, FleetModel))
        return [model.fleet.ledgers[endpoint].context_tokens for endpoint in replica.pool.endpoints]

    first, second = await start(server.url, config=config), await start(server.url, config=config)
    exchanges = [first.send(seed) for seed in range(5)]
    await eventually(lambda: booked(second) == booked(first))
    assert sum(map(bool, booked(second))) == 5

    later = await start(server.url, config=config)
    await eventually(lambda: later.gauge("llm_d_epp_prefix_indexer_size") and later.in_flight == 5)
    assert not any(booked(later))
    for exchange in exchanges:
        first.director.close(exchange)
    await eventually(lambda: not any(booked(second)))


async def test_sequences_and_sessions_survive_the_replacement_of_every_replica(server, start):
    config = "plugins: [{type: session-affinity-filter, parameters: {strategy: session_id}}, {type: random-picker}]"

    def call_all(replica, starts):
        picks = []
        for number in range(1, 11):
            parameters = {"sequence_id": number, "sequence_start": starts}
            step = {"parameters": parameters, "inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]}
            exchange, waiting = open_exchange(replica.director, step, "/v2/models/m/infer")
            assert waiting is None
            picks += [exchange, route(replica.director, headers={"x-session-id": str(number)})]
        return [exchange.response.endpoint.address for exchange in picks]

    async def caught_up(replica, other):
        """Each read takes from every stream, so by the second of two notes in turn the others have been read too."""
        for turn in range(2):
            other.say(note := f"{id(other)} {turn}")
            await eventually(lambda note=note: note in replica.notes.heard)

    old, peer = await start(server.url, config=config), await start(server.url, config=config)
    homes = call_all(old, starts=True)
    assert len(set(homes)) > 1
    await caught_up(peer, old)
    assert call_all(peer, starts=False) == homes
    await peer.stop()
    await old.stop()

    new = await start(server.url, config=config)
    await caught_up(new, await start(server.url, config=config))
    assert call_all(new, starts=False) == homes


async def test_what_release_0_1_0_wrote_is_understood(server, start):
    """Its own bytes: a prompt on the second pod, a session on the third, a sequence on the fourth, and its load."""
    config = """plugins: [{type: prefix-cache-scorer},
        {type: session-affinity-filter, parameters: {strategy: session_id}}]"""
    replica, client, sender = await start(server.url, config=config), server.client(), b"\x82\xa6sender\xa3old"
    prefix = bytes.fromhex("c418f4f358e6b402a9c6f66128aede816fd94dfd41d73f34f3a4")
    for plugin, update in {
        "approx-prefix-cache-producer": b"\xae127.0.1.2:8000" + prefix,
        "session-affinity-filter": bytes.fromhex("c410ddcb22b511c75a0ad6b9d4d14ff6be13") + b"\xae127.0.1.3:8000",
        "sequence-affinity": bytes.fromhex("c41057a92bdbef9f0a1170141ae3e1b143c7") + b"\xae127.0.1.4:8000",
    }.items():
        client.xadd(f"epp:v1:default/pool:plugin:{plugin}", {"m": sender + b"\xa7updates\x91\x92" + update})
    for load_there in (2, 3):  # By the second, every stream has been read.
        counts = sender + b"\xa9in_flight\x81\xae127.0.1.5:8000" + bytes([load_there])
        client.xadd("epp:v1:default/pool:in-flight", {"m": counts})
        await eventually(lambda expected=load_there: replica.in_flight == expected)

    assert held(replica.director, {"model": "m", "prompt": "word " * 120}) == [0, 1, *[0] * 6]
    step = {"parameters": {"sequence_id": 7}, "inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]}
    for _ in range(3):
        assert route(replica.director, headers={"x-session-id": "s"}).response.endpoint.address == "127.0.1.3:8000"
        assert route(replica.director, step, "/v2/models/m/infer").response.endpoint.address == "127.0.1.4:8000"
    assert replica.dropped("in") == 0


async def test_counts_add_up_and_are_never_echoed(server, start):
    replicas = [await start(server.url) for _ in range(3)]
    changes = []
    replicas[0].pool.on_change.append(lambda: changes.append(replicas[0].in_flight))
    exchanges = [(replica, replica.send(seed)) for n, replica in enumerate(replicas, 1) for seed in range(n)]
    await eventually(lambda: [replica.in_flight for replica in replicas] == [6, 6, 6])
    assert changes[-1] == 6
    assert [replica.gauge("epp_peers") for replica in replicas] == [2, 2, 2]

    for replica, exchange in exchanges:
        replica.director.close(exchange, aborted=False)
    await eventually(lambda: all(e.in_flight == 0 for replica in replicas for e in replica.pool.endpoints))


async def test_a_peers_counts_expire_even_while_the_store_hangs(server, start):
    first, second = await start(server.url), await start(server.url)
    first.send(1), second.send(2)
    await eventually(lambda: first.in_flight == second.in_flight == 2)
    os.kill(server.pid, signal.SIGSTOP)
    try:
        first.time += load.EXPIRY_SECONDS
        await eventually(lambda: first.in_flight == 1)
    finally:
        os.kill(server.pid, signal.SIGCONT)
    second.time += sharing.HEARTBEAT_SECONDS
    await eventually(lambda: first.in_flight == 2, "the heartbeat")


async def test_a_pod_that_leaves_and_returns_is_never_negative(server, start):
    first, second = await start(server.url, endpoints=1), await start(server.url, endpoints=1)
    exchange = first.send(1)
    await eventually(lambda: second.in_flight == 1)
    (old,) = second.pool.endpoints
    second.pool.replace([])
    second.pool.replace(make_endpoints(1))
    await eventually(lambda: old.in_flight == 0)
    first.director.close(exchange, aborted=False)
    await eventually(lambda: second.in_flight == 0)


async def test_pools_do_not_hear_each_other(server, start):
    first, second, other = await start(server.url), await start(server.url), await start(server.url, pool="other")
    others_peer = await start(server.url, pool="other")
    first.send(1), first.say("ours")
    await eventually(lambda: second.notes.heard and second.in_flight)
    others_peer.say("theirs")
    await eventually(lambda: other.notes.heard)
    assert (first.notes.heard, second.notes.heard, other.notes.heard) == ([], ["ours"], ["theirs"])
    assert other.in_flight == 0


async def test_what_was_learned_in_an_outage_arrives_after_it(tmp_path, server, start, caplog):
    first, second = await start(server.url), await start(server.url)
    # The next store's ids will be lower than this one's, as when its clock is behind.
    server.client().xadd(NOTES, {"m": messages.encode(messages.Updates("x", [["before"]]))}, id="99999999999999-0")
    await eventually(lambda: second.notes.heard)
    server.kill()
    await eventually(lambda: not first.sharing.connected and not second.sharing.connected)
    first.say("during")
    await eventually(lambda: not first.notes.unsent)
    with Valkey(tmp_path, port=server.port):
        await eventually(lambda: second.notes.heard == ["before", "during"])
        await eventually(lambda: first.sharing.connected)
        assert 2 <= len([r for r in caplog.records if r.levelno == logging.WARNING]) <= 4, "once a direction a replica"


async def test_rubbish_costs_only_itself(server, start):
    replica, client, pack = await start(server.url), server.client(), msgspec.msgpack.encode
    address = replica.pool.endpoints[0].address
    anywhere = [b"", b"\xc1", pack([1]), pack({"sender": 1}), b"\x91" * 100_000, bytes(messages.MAX_BYTES + 1)]
    counts = [pack({"sender": "x", "in_flight": {address: count}}) for count in (-1, 10**9, "1", 0.5)]
    notes = [pack({"sender": "x", "updates": updates}) for updates in (5, [5], [[1, 2]])]
    for key, rubbish in ((COUNTS, anywhere + counts), (NOTES, anywhere + notes)):
        client.xadd(key, {"other": "field"})
        for message in rubbish:
            client.xadd(key, {"m": message})
    client.xadd(COUNTS, {"m": pack({"sender": "y", "in_flight": {address: 2, "127.9.9.9:1": 7}, "newer": "field"})})
    client.xadd(NOTES, {"m": pack({"sender": "y", "updates": [["good"]]})})
    await eventually(lambda: replica.notes.heard == ["good"] and replica.in_flight == 2)
    assert replica.dropped("in") == 2 * (len(anywhere) + 1) + len(counts) + len(notes)


async def test_a_plugin_whose_updates_cannot_be_sent_stops_nothing_else(server, start):
    first, second = await start(server.url), await start(server.url)
    first.say(object())
    await eventually(lambda: first.dropped("out") == 1)
    first.say(bytes(messages.MAX_BYTES), "small")
    await eventually(lambda: second.notes.heard == ["small"])
    assert first.dropped("out") == 2


async def test_the_history_and_the_outbox_are_bounded(server, start, monkeypatch):
    monkeypatch.setattr(topic, "HISTORY_BYTES", 200_000)
    monkeypatch.setattr(topic, "OUTBOX_BYTES", 100_000)
    first, second, client = await start(server.url), await start(server.url), server.client()
    for number in range(30):
        first.say(bytes([number]) * 20_000)
        await eventually(lambda number=number: len(second.notes.heard) > number)
    assert 9 <= client.xlen(NOTES) <= 11
    assert all(0 < client.ttl(key) <= store.UNUSED_KEY_SECONDS for key in client.scan_iter())

    first.say(*(bytes([number]) * 20_000 for number in range(100, 130)))
    await eventually(lambda: second.notes.heard[-1][0] == 129)
    assert [note[0] for note in second.notes.heard[30:]] == [126, 127, 128, 129]
    assert first.dropped("out") == 26


def test_the_number_of_peers_is_bounded():
    pool = make_director(CONFIG, 1).pool
    peers = load.PeerLoad(pool)
    for number in range(load.MAX_PEERS * 2):
        peers.record(str(number), {pool.endpoints[0].address: 1}, now=0)
    peers.settle(now=0)
    assert (pool.endpoints[0].in_flight, peers.own()) == (load.MAX_PEERS, {})


async def test_mutual_tls_and_a_user_with_the_documented_rights(tmp_path, start):
    folder = write_certificate(tmp_path / "tls")
    user = f"--user epp on >{PASSWORD} ~epp:* +xadd +xread +xrevrange +expire +select --user default off"
    with Valkey(tmp_path, *user.split(), tls=folder) as server:
        files = f"ssl_ca_certs={folder}/tls.crt&ssl_certfile={folder}/tls.crt&ssl_keyfile={folder}/tls.key"
        url = f"valkeys://epp:{ESCAPED}@127.0.0.1:{server.port}/3?{files}\n"
        first, second = await start(url), await start(url)
        first.say("hello")
        await eventually(lambda: second.notes.heard == ["hello"])


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("password", "invalid username-password"),
        ("no AUTH", "unknown command"),
        ("authority", "certificate verify failed"),
        ("name", "mismatch"),
    ],
)
async def test_a_refusal_is_logged_without_the_password(tmp_path, start, caplog, fault, said):
    settings = {"password": ["--requirepass", "other"], "no AUTH": ["--rename-command", "AUTH", ""]}.get(fault)
    tls = None if settings else write_certificate(tmp_path / "tls", "127.0.0.2" if fault == "name" else "127.0.0.1")
    with Valkey(tmp_path, *(settings or ["--tls-auth-clients", "no"]), tls=tls) as server:
        url = f"{'rediss' if tls else 'redis'}://:{ESCAPED}@127.0.0.1:{server.port}"
        replica = await start(url + (f"?ssl_ca_certs={tls}/tls.crt" if fault == "name" else ""), wait=False)
        await eventually(lambda: len(caplog.records) >= 2)
        logged = repr([vars(record) for record in caplog.records])
        assert said in logged
        assert "s3cret" not in logged
        assert not replica.sharing.connected


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:6379",
        "http://:s3cret@127.0.0.1",
        "valkey://",
        "valkey://:s3cret/x@127.0.0.1",
        "valkey://user:123/s3cret@127.0.0.1",
        "valkey://user:123#s3cret@127.0.0.1",
        "valkeys://user:123?s3cret@127.0.0.1",
        "valkey://:s3cret@127.0.0.1:99999",
        "valkey://:s3cret@[::1",
        "valkey://127.0.0.1?password=s3cret",
        "valkey://:s3cret@127.0.0.1?ssl_ca_certs=/",
        "valkeys://:s3cret@127.0.0.1?ssl_ca_certs=/no/such/file",
        f"valkeys://:s3cret@127.0.0.1?ssl_certfile={os.devnull}",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(SetupError, match="state URL") as refusal:
        Store(url)
    assert "s3cret" not in str(refusal.value)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey.asyncio", None)
    with pytest.raises(SetupError, match=r"inference-epp\[valkey\]"):
        Store("valkey://127.0.0.1")


async def test_sharing_moves_to_the_new_primary_after_a_failover(server, start, tmp_path):
    with Valkey(tmp_path) as promoted:
        async with Relay(server.port) as service:
            first, second = [await start(f"valkey://127.0.0.1:{service.port}") for _ in range(2)]
            service._target = promoted.port  # As with a Service, open connections stay where they are.
            server.client().replicaof("127.0.0.1", free_port())
            first.say("hello")
            await eventually(lambda: "hello" in second.notes.heard and first.sharing.connected)
            assert promoted.client().xlen(NOTES)


async def test_a_reader_that_was_cut_off_does_not_go_back_to_the_old_primary(server, tmp_path):
    with Valkey(tmp_path) as promoted:
        async with Relay(server.port) as service:
            reader, cursors = Store(f"valkey://127.0.0.1:{service.port}"), {NOTES: store.BEGINNING}

            def read_on_two_connections():
                return asyncio.gather(reader.read(cursors, wait=False), reader.read(cursors, wait=False))

            async def listen():
                while True:
                    await reader.read(cursors, wait=True)

            assert await read_on_two_connections() == [[], []]
            listening, service._target = asyncio.create_task(listen()), promoted.port
            await eventually(lambda: server.client().info()["blocked_clients"])
            server.client().replicaof("127.0.0.1", free_port())
            await eventually(listening.done)
            assert "UNBLOCKED" in str(listening.exception())
            promoted.client().xadd(NOTES, {"m": b"hello"})
            assert all(await read_on_two_connections())
            await reader.close()


class Live(Notes):
    replays = False


def add_live(replica):
    live = Live("live", None, replica.director.context)
    replica.sharing.use([replica.notes, live])
    return live


async def test_a_plugin_that_wants_no_history_hears_none_after_a_reload_or_an_outage(server, start):
    async def tell(word):
        theirs.unsent.append([word])
        for turn in range(2):  # Each read takes from every stream, so by the second note that one has been read too.
            first.say(note := f"{word} {turn}")
            await eventually(lambda note=note: note in second.notes.heard)

    async with Relay(server.port) as service:
        first, second = await start(f"valkey://127.0.0.1:{service.port}"), await start(server.url)
        theirs = add_live(first)
        await tell("before the reload")
        ours = add_live(second)
        second.say("wake the reader")
        await eventually(lambda: all(each.cursor for each in second.sharing._topics.values()))
        async with service.cut():
            first.say("anyone there?")
            await eventually(lambda: not first.sharing._working["write"])
            theirs.unsent.append(["in the outage"])
            await eventually(lambda: not theirs.unsent)
        await eventually(lambda: first.sharing.connected)
        await tell("now")
    assert ours.heard == ["now"]
