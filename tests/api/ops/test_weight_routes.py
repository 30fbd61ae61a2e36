"""A trainer's routes, on the stub engine under the real supervisor."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from vllm.config import WeightTransferConfig

from app.api.ops import weight_routes
from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.operated import PLAIN
from tests.support.replay import saying
from tests.support.supervised_server import SupervisedServer

INIT = {
    "master_address": "127.0.0.1",
    "master_port": 51216,
    "rank_offset": 1,
    "world_size": 2,
    "packed": True,
}
NORM = {"names": ["model.norm.weight"], "dtype_names": ["bfloat16"], "shapes": [[2048]]}
HEAD = {"names": ["lm_head.weight"], "dtype_names": ["float32"], "shapes": [[128256, 2048]]}
RELOAD = {"method": "reload_weights"}


@pytest.fixture(scope="module")
def supervised(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "db"
    with (
        pytest.MonkeyPatch.context() as patch,
        SupervisedServer("--max-engine-restarts", 100, "--store", store) as server,
    ):
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        patch.setattr("app.engine.launch.supervisor._MAX_BACK_OFF", 0)
        # For the coming launches, and for this one.
        for config in (server.core.config, server.core.service.serving()[1]._client.vllm_config):
            patch.setattr(config, "weight_transfer_config", WeightTransferConfig())
        yield server


@pytest.fixture
def server(supervised):
    supervised.post("/init_weight_transfer_engine", init_info=INIT)
    supervised.core.service.mode.weights.shared.largest_update = 0
    supervised.core.stub.controls.calls.clear()
    yield supervised
    supervised.core.stub.controls.refusals.clear()
    supervised.post("/init_weight_transfer_engine", init_info=INIT)
    supervised.post("/wake_up")
    supervised.post("/collective_rpc", **RELOAD)
    assert supervised.is_ready()


def update(server, *parts, **finish):
    server.post("/start_weight_update")
    for part in parts or [NORM]:
        server.post("/update_weights", update_info=part)
    return server.http.post("/finish_weight_update", json=finish)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def calls(server):
    """What the engine and its workers have been asked to do."""
    return [each[1] if each[0] == "collective_rpc" else each[0] for each in server.core.stub.controls.calls]


def long_reply(server):
    return server.http.stream("POST", CHAT, json={"messages": saying("on ", repeat=30_000), "stream": True})


def restart(server):
    restarts = server.restarts
    server.core.stub.controls.is_fatal = True
    assert refusal(server.http.get("/weight_info")) == (503, "engine_unavailable")
    wait_until(lambda: server.restarts > restarts and server.http.get("/v1/models").is_success)


def assert_stale(server, reason):
    for response in (server.http.get("/ready"), server.http.post(CHAT, json={"messages": saying("a")})):
        assert refusal(response) == (503, "weights_stale")
        assert reason in response.json()["error"]["message"]
    assert (server.metric("prefrontal_weights_stale"), server.metric("prefrontal_ready")) == (1, 0)
    assert server.http.get("/health", headers={"user-agent": "python-requests/2"}).is_success
    assert refusal(server.http.post("/resume")) == (409, "weights_stale")
    assert refusal(server.http.post("/update_weight_version", json={"new_version": "a"}))[0] == 409


def test_each_route_needs_the_switch_and_an_admin_key(operated, monkeypatch):
    for route in weight_routes.router.routes:
        (method,) = route.methods
        monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
        assert operated.http.request(method, route.path, headers=PLAIN).status_code == 403
        monkeypatch.delenv("VLLM_SERVER_DEV_MODE")
        assert "VLLM_SERVER_DEV_MODE=1" in operated.http.request(method, route.path).text


def test_an_update_holds_requests_until_it_is_finished(server):
    assert server.http.get("/get_world_size").json() == {"world_size": 1}
    server.post("/start_weight_update")
    server.post("/update_weights", update_info=NORM)
    assert server.core.stub.controls.calls[0] == ("pause_generation", "keep", True)
    assert refusal(server.http.get("/ready")) == (503, "weights_updating")
    for path in ("/resume", "/wake_up", "/sleep", "/pause?mode=wait"):
        assert refusal(server.http.post(path)) == (409, "weights_updating")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.chat, saying("Held"))
        wait_until(lambda: server.http.get("/load").json()["server_load"] == 1)
        server.post("/update_weights", update_info=[HEAD])
        assert not held.done()
        server.post("/finish_weight_update", weight_version="step 1")
        assert held.result()["choices"][0]["message"]["content"] == "Held"
    assert calls(server)[1:] == [
        *("start_weight_update", "update_weights", "update_weights", "finish_weight_update"),
        *("set_weight_version", "resume_scheduler"),
    ]
    assert server.http.get("/weight_info").json() == {"weight_version": "step 1"}
    assert server.metric("vllm:rl_weight_update_operation_duration_seconds_count", operation="update") >= 2


def test_a_trainer_that_pauses_keeps_its_pause_and_its_caches(server):
    server.post("/pause?mode=keep&clear_cache=false")
    assert update(server).is_success
    assert calls(server)[1:] == ["start_weight_update", "update_weights", "finish_weight_update"]
    assert refusal(server.http.get("/ready")) == (503, "engine_paused")


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"names": ["model.nrom.weight"]}, "update_info.names[0]", "model.nrom.weight"),
        ({"names": [7]}, "update_info.names[0]", "string"),
        ({"shapes": [[2049]]}, "update_info.shapes[0]", "model.norm.weight has the shape [2048]"),
        ({"shapes": [[-1]]}, "update_info.shapes[0]", "model.norm.weight"),
        ({"shapes": [["2048"]]}, "update_info.shapes[0][0]", "integer"),
        ({"dtype_names": ["load"]}, "update_info.dtype_names[0]", "'load'"),
        ({"dtype_names": ["int64"]}, "update_info.dtype_names[0]", "floating-point"),
        ({"dtype_names": []}, "update_info", "dtype_names"),
        ({key: value * 2 for key, value in NORM.items()}, "update_info.names[1]", "twice"),
        ({"src": -1}, "update_info.src", "-1"),
        ({"packed": True}, "update_info", "'packed'"),
        ({"ipc_handles_pickled": "gAQu"}, "update_info.ipc_handles_pickled", "pickle"),
    ],
)
def test_a_bad_update_never_reaches_the_engine(server, change, param, words):
    server.post("/start_weight_update")
    response = server.http.post("/update_weights", json={"update_info": NORM | change})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]
    finished = server.http.post("/finish_weight_update", json={"weight_version": "new"})
    assert refusal(finished) == (400, "weight_update_failed")
    assert not calls(server)
    assert server.is_ready()


def test_nor_does_any_other_bad_call(server, tmp_path):
    init = "/init_weight_transfer_engine"
    for path, body, param in [
        (init, {}, "init_info"),
        (init, {"init_info": INIT | {"world_size": 1}}, "init_info.world_size"),
        (init, {"init_info": INIT | {"master_port": 70000}}, "init_info.master_port"),
        (init, {"init_info": INIT | {"master_address": None}}, "init_info"),
        (init, {"init_info": {"world_size": 2}}, "init_info.rank_offset"),
        *(
            ("/update_weight_version", {"new_version": bad}, "new_version")
            for bad in (3, "", "a\n", "a" * 257)
        ),
        ("/finish_weight_update", {"weight_version": ["a"]}, "weight_version"),
        ("/weight_checker", {"action": "compare"}, "baseline"),
        ("/collective_rpc", {"method": "save_sharded_state"}, "method"),
        ("/collective_rpc", RELOAD | {"kwargs": {"weights_iterator": "a"}}, "kwargs.weights_iterator"),
        ("/collective_rpc", RELOAD | {"kwargs": {"weights_path": str(tmp_path)}}, "kwargs.weights_path"),
        ("/start_draft_weight_update", {}, None),
    ]:
        response = server.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param), body
    for path in ("/update_weights", "/finish_weight_update"):
        assert refusal(server.http.post(path, json={"update_info": NORM})) == (
            409,
            "weight_update_out_of_order",
        )
    assert not calls(server)


def test_an_engine_that_restarts_after_an_update_serves_nothing_until_the_next(server):
    assert update(server, NORM, HEAD, weight_version="1").is_success
    with mock.patch("app.engine.weight_state.logger") as logger, long_reply(server) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if "on" in line)
        restart(server)
        assert json.loads([line for line in lines if "{" in line][-1][6:])["error"]["code"] == "weights_stale"
    assert "a new one lacks the update" in logger.error.call_args.args[0]
    assert not server.core.stub.received
    assert_stale(server, "a new one lacks the update")
    assert server.http.get("/weight_info").json() == {"weight_version": "default"}

    assert "/init_weight_transfer_engine" in server.http.post("/start_weight_update").text
    server.post("/init_weight_transfer_engine", init_info=INIT)
    server.post("/start_weight_update")
    assert server.http.post("/finish_weight_update").status_code == 400
    assert "values" in update(server, NORM).text
    assert_stale(server, "did not finish")
    assert update(server, NORM, HEAD).is_success
    assert server.chat(saying("Back"))["choices"][0]["message"]["content"] == "Back"
    assert server.metric("prefrontal_weights_stale") == 0


def test_so_does_one_that_dies_in_an_update_and_a_background_response_fails(server):
    responses = server.openai.responses
    running = responses.create(model=server.model, input=saying("on ", repeat=30_000), background=True)
    wait_until(lambda: any(run.has_begun for run in server.core.service.runs.values()))
    server.post("/start_weight_update")
    server.post("/update_weights", update_info=NORM)
    restart(server)
    assert_stale(server, "a new one lacks the update")
    assert server.http.post("/finish_weight_update").status_code == 409
    error = wait_until(lambda: responses.retrieve(running.id).error)
    assert "a new one lacks the update" in error.message


def test_a_version_of_the_checkpoints_own_weights_outlasts_a_restart(server):
    server.core.service.mode.weights.shared.identity = 0
    assert server.post("/update_weight_version", new_version="é") == {"success": True, "new_version": "é"}
    restart(server)
    assert server.is_ready()
    assert server.http.get("/weight_info").json() == {"weight_version": "é"}


@pytest.mark.parametrize("failing", ["update_weights", "finish_weight_update", "the checks", "the trainer"])
def test_an_update_that_fails_half_way_ends_the_replies(server, failing):
    with long_reply(server) as reply:
        server.post("/start_weight_update")
        server.post("/update_weights", update_info=NORM)
        server.core.stub.controls.refusals[failing] = "Out of memory."
        if failing == "the trainer":
            server.post("/start_weight_update")
        else:
            part = HEAD | {"shapes": [[1]]} if failing == "the checks" else HEAD
            server.http.post("/update_weights", json={"update_info": part})
            assert not server.http.post("/finish_weight_update").is_success
        assert "weights_stale" in reply.read().decode()[-400:]
    assert_stale(server, "did not finish")
    server.core.stub.controls.refusals.clear()
    assert update(server, NORM, HEAD).is_success
    assert server.chat(saying("Back"))


def test_level_2_takes_an_update_between_the_two_halves_of_waking(server):
    with ThreadPoolExecutor() as pool:
        server.post("/pause?mode=keep")
        held = pool.submit(server.chat, saying("Held"))
        wait_until(lambda: server.core.stub._sequences)
        assert server.post("/sleep?level=2&mode=keep") == {"status": "sleeping", "level": 2}
        assert server.metric("vllm:engine_sleep_state", sleep_state="discard_all") == 1
        assert refusal(server.http.post("/start_weight_update")) == (409, "engine_asleep")
        server.post("/wake_up?tags=weights")
        assert update(server).is_success
        assert refusal(server.http.get("/ready")) == (503, "engine_asleep")
        assert server.post("/wake_up?tags=weights&tags=kv_cache")["status"] == "awake"
        assert server.core.stub.controls.calls[-1] == ("wake_up", ["kv_cache"])
        assert held.result()["choices"][0]["message"]["content"] == "Held"


def test_waking_from_level_2_without_an_update_serves_nothing(server):
    with long_reply(server) as reply:
        server.post("/sleep?level=2&mode=keep")
        assert server.post("/wake_up")["status"] == "awake"
        assert "weights_stale" in reply.read().decode()[-400:]
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert_stale(server, "discarded")
    assert server.post("/collective_rpc", **RELOAD) == {"results": [None]}
    assert server.chat(saying("Back"))


@pytest.mark.slow
def test_a_call_that_waits_for_the_trainer_outlasts_the_stall_timeout_and_its_client(server, monkeypatch):
    monkeypatch.setattr(server.core.service.serving()[1], "_stall_seconds", 2)
    mode, controls, restarts = server.core.service.mode, server.core.stub.controls, server.restarts
    server.post("/start_weight_update")
    with mock.patch.object(mode, "explains_silence", wraps=mode.explains_silence) as silences:
        controls.may_answer.clear()
        with server.open_stream("/update_weights", update_info=NORM):
            wait_until(lambda: controls.calls)
        wait_until(lambda: silences.called)
        controls.may_answer.set()
    server.post("/finish_weight_update")
    assert ("update_weights" in calls(server), server.restarts) == (True, restarts)
    assert server.is_ready()
