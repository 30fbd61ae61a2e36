"""What routers and operators do to a fleet, on vLLM's own scheduler. No KV block is really moved."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import pytest
import zmq

from tests.support.adapters import write_adapter
from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.replay import saying
from tests.support.server import Server
from tests.support.sidecar import MALFORMED, bodies, decode_leg, prefill_leg

pytestmark = pytest.mark.slow

BODIES = bodies("Red green blue")
CONNECTOR = ("--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"}))
SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


@pytest.fixture(scope="module")
def servers(folder):
    events = json.dumps({"enable_kv_cache_events": True, "endpoint": f"ipc://{folder}/events"})
    adapters = (
        "--enable-lora",
        "--max-loras",
        2,
        "--lora-modules",
        f"first={write_adapter(folder / 'first')}",
    )
    env = SWITCHES | {"REPLAY_READS": str(folder / "reads")}
    with (
        Server.replay(*CONNECTOR, "--kv-events-config", events, env=env) as prefill,
        Server.replay(*CONNECTOR, *adapters, "--api-server-count", 2, env=env) as decode,
    ):
        yield prefill.wait_ready(), decode.wait_ready()


def reads_of(folder, prefill_reply):
    reads = map(json.loads, (folder / "reads").read_text().splitlines())
    return [
        read for read in reads if read["request"] == prefill_reply["kv_transfer_params"]["remote_request_id"]
    ]


def on_any_front_end(server, method, path, **options):
    """The answers on 12 new connections, each of which either process may accept."""
    return [
        httpx.request(method, server.url + path, trust_env=False, timeout=60, **options) for _ in range(12)
    ]


@pytest.mark.parametrize("path", BODIES)
def test_the_decoder_reads_the_blocks_that_the_prefiller_names(servers, folder, path):
    prefill, decode = servers
    assert decode.post("/reset_prefix_cache")["success"]
    first = prefill.post(path, **prefill_leg(path, BODIES[path]))
    assert "Red green blue" in json.dumps(decode.post(path, **decode_leg(BODIES[path], first)))
    (read,) = reads_of(folder, first)
    assert read["from"] == first["kv_transfer_params"]["remote_block_ids"]
    assert read["blocks"] == len(read["from"][0]) > 0
    wait_until(lambda: decode.metric("vllm:external_prefix_cache_hits_total"))


def test_a_refused_leg_gives_the_blocks_back_and_no_object_kills_the_engine(servers, folder):
    prefill, decode = servers
    first = prefill.post(CHAT, **prefill_leg(CHAT, BODIES[CHAT]))
    assert (
        decode.http.post(CHAT, json=decode_leg(BODIES[CHAT], first) | {"model": "other"}).status_code == 404
    )
    assert wait_until(lambda: reads_of(folder, first))[0]["blocks"] == 0
    for transfer in MALFORMED:
        assert decode.http.post(CHAT, json=BODIES[CHAT] | {"kv_transfer_params": transfer}).status_code == 400
    assert decode.metric("prefrontal_engine_restarts_total") == 0


def test_kv_events_have_the_ids_that_render_gives(servers):
    prefill, _ = servers
    (source,) = prefill.http.get("/kv_event_sources").json().values()
    body = {"messages": saying("An event")}
    with zmq.Context() as context, context.socket(zmq.SUB) as events:
        events.subscribe(b"")
        events.connect(source["endpoint"])
        salts = iter(range(1000))  # A subscription takes a moment, and a salt makes each prompt's blocks new.
        wait_until(lambda: prefill.post(CHAT, **body, cache_salt=str(next(salts))) and events.poll(500))
        _, batch, *_ = msgspec.msgpack.decode(events.recv_multipart()[-1])
    stored = next(event["token_ids"] for event in batch if event["type"] == "BlockStored")
    assert stored == prefill.post(f"{CHAT}/render", **body)["token_ids"][: len(stored)] != []


def test_every_front_end_knows_of_a_pause_and_none_takes_it_for_a_death(servers):
    _, server = servers
    restarts = server.metric("prefrontal_engine_restarts_total")
    endless = {"messages": saying("on ", repeat=30_000), "stream": True}
    for stop, go_on in (("/pause", "/resume"), ("/sleep", "/wake_up")):
        with ThreadPoolExecutor(6) as pool:
            options = {"json": endless, "trust_env": False, "timeout": 300}
            replies = [pool.submit(httpx.post, server.url + CHAT, **options) for _ in range(6)]
            wait_until(lambda: server.metric("vllm:num_requests_running") == 6)
            server.post(stop)
            assert {each.status_code for each in on_any_front_end(server, "GET", "/ready")} == {503}
            server.post(go_on)
            assert all("Try again when it is" in reply.result().text[-300:] for reply in replies)
        assert {each.status_code for each in on_any_front_end(server, "GET", "/ready")} == {200}
    assert server.metric("prefrontal_engine_restarts_total") == restarts


def test_adapters_are_shared_by_front_ends_and_a_decode_leg_outlives_the_engine(servers, folder):
    prefill, server = servers
    added = {"lora_name": "second", "lora_path": write_adapter(folder / "second")}
    server.http.post("/v1/load_lora_adapter", json=added).raise_for_status()
    repeat = 16_000  # The replies must still be running after twelve scrapes.
    body = {"messages": saying("on ", repeat=repeat)}
    leg = decode_leg(body, prefill.post(CHAT, **prefill_leg(CHAT, body)))
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.post, CHAT, **each) for each in (leg, body | {"model": "second"})]
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        running = 'running_lora_adapters="second"'
        wait_until(lambda: all(running in page.text for page in on_any_front_end(server, "GET", "/metrics")))
        server.post("/pause?mode=keep&clear_cache=false")
        server.engines()[0].kill()
        assert [each.result()["choices"][0]["message"]["content"] for each in replies] == ["on " * repeat] * 2
    for name in ("first", "second"):
        answers = on_any_front_end(server, "POST", CHAT, json={"model": name, "messages": saying("a")})
        assert {each.json()["model"] for each in answers} == {name}
