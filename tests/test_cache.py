from concurrent.futures import ThreadPoolExecutor

import pytest

from app import cache as cache_module
from app.cache import DEFAULT_CACHE_BYTES, SharedCache, SizedCache, set_cache_budget
from app.cli.flags import parse_serve_flags
from app.errors import StartupError
from app.prompt.tools.tool_fitting import ToolFitter
from tests.prompt.samples import TIDE, say
from tests.support.chat import CHAT
from tests.support.local_server import LocalServer
from tests.support.protocols import RESPONSES
from tests.support.replay import saying


@pytest.fixture(autouse=True)
def own_budget(monkeypatch):
    monkeypatch.setattr(cache_module, "_shared", SizedCache(DEFAULT_CACHE_BYTES))


def bytes_held():
    return cache_module._shared._entries.currsize


def test_what_is_in_use_stays_and_the_rest_goes():
    cache = SizedCache(100)
    cache.put("in use", "kept", 10)
    for number in range(50):
        cache.put(number, "passing", 10)
        assert cache.get("in use") == "kept"
    assert [number for number in range(50) if cache.get(number)] == list(range(41, 50))


def test_one_huge_entry_evicts_nothing():
    set_cache_budget(100)
    cache = SharedCache(max_share=1 / 2)
    cache.put("small", "kept", 10)
    cache.put("huge", "refused", 95, replaces="small")
    assert (cache.get("small"), cache.get("huge")) == ("kept", None)


def test_an_entry_takes_the_room_of_the_one_that_it_replaces():
    cache = SizedCache(100)
    cache.put("other", "kept", 50)
    cache.put("turn 1", "old", 50)
    cache.put("turn 2", "new", 50, replaces="turn 1")
    assert [cache.get(key) for key in ("other", "turn 1", "turn 2")] == ["kept", None, "new"]


def test_views_share_one_budget_and_no_entries():
    set_cache_budget(100)
    first, second = SharedCache(), SharedCache()
    first.put("key", "first's", 10)
    second.put("other", "second's", 10, replaces="key")
    assert (first.get("key"), second.get_all(["key", "other"])) == ("first's", [None, "second's"])
    for number in range(10):
        second.put(number, "passing", 10)
    assert (first.get("key"), bytes_held()) == (None, 100)


def test_threads_never_exceed_the_budget():
    set_cache_budget(1000)
    views = [SharedCache(max_share=1) for _ in range(3)]

    def put(number):
        views[number % 3].put(number % 50, "value", 1 + number * 37 % 700)
        return bytes_held()

    with ThreadPoolExecutor(4) as pool:
        assert 500 < max(pool.map(put, range(3000))) <= 1000


def test_the_budget_is_a_flag_a_variable_and_a_key_of_the_file(tmp_path, monkeypatch):
    def budget(*flags):
        return parse_serve_flags(["m", *flags])[0].max_cache_bytes

    (tmp_path / "c.yaml").write_text("max-cache-bytes: 7")
    assert budget() == 320 * 2**20
    assert budget("--max-cache-bytes", "0") == 0
    assert budget("--config", str(tmp_path / "c.yaml")) == 7
    with pytest.raises(StartupError, match="max-cache-bytes"):
        budget("--max-cache-bytes=-1")
    monkeypatch.setenv("PREFRONTAL_MAX_CACHE_BYTES", "9")
    assert budget() == 9


def test_tools_are_fitted_alike_without_a_cache():
    fitter = ToolFitter(lambda tool: f"{tool['function']['name']}: {tool['function'].get('description')}")
    fitted = fitter.fit([TIDE])
    assert bytes_held() > 0
    set_cache_budget(0)
    assert (fitter.fit([TIDE]), bytes_held()) == (fitted, 0)


def session(server):
    """What a server makes of a resent conversation and of a stored one. It checks the bound too."""
    answer = '{"tide": 1}'
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
    history, chain, results = [], {}, []
    for turn in range(12):
        question = say("user", f"Question {turn}? " * 60)
        history += [question, say("assistant", f"Answer {turn}.")]
        body = {"messages": [*history, *saying(answer)], "tools": [TIDE], "response_format": schema}
        results.append(server.post(f"{CHAT}/render", **body)["token_ids"])
        assert server.post(CHAT, **body)["choices"][0]["message"]["content"] == answer
        response = server.post(RESPONSES, input=[question, *saying("Fine.")], **chain)
        chain = {"previous_response_id": response["id"]}
        results.append(response["usage"]["input_tokens"])
        assert bytes_held() <= server.core.service.settings.max_cache_bytes
    return results


@pytest.mark.slow
def test_a_server_keeps_to_its_budget_and_answers_alike_under_any(tmp_path):
    results, held = {}, {}
    for budget in (DEFAULT_CACHE_BYTES, 100_000, 0):
        with LocalServer("--max-cache-bytes", budget, "--store", tmp_path / f"{budget}.db") as server:
            results[budget], held[budget] = session(server), bytes_held()
    assert results[DEFAULT_CACHE_BYTES] == results[100_000] == results[0]
    assert held[DEFAULT_CACHE_BYTES] > 100_000 >= held[100_000] > held[0] == 0
