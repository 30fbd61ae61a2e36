from app.cache import SizedCache


def test_what_is_in_use_stays_and_the_rest_goes():
    cache = SizedCache(100)
    cache.put("in use", "kept", 10)
    for number in range(50):
        cache.put(number, "passing", 10)
        assert cache.get("in use") == "kept"
    assert [number for number in range(50) if cache.get(number)] == list(range(41, 50))


def test_one_huge_entry_evicts_nothing():
    cache = SizedCache(100, largest_share=1 / 2)
    cache.put("small", "kept", 10)
    cache.put("huge", "refused", 95, replaces="small")
    assert (cache.get("small"), cache.get("huge")) == ("kept", None)


def test_an_entry_takes_the_room_of_the_one_that_it_replaces():
    cache = SizedCache(100)
    cache.put("other", "kept", 50)
    cache.put("turn 1", "old", 50)
    cache.put("turn 2", "new", 50, replaces="turn 1")
    assert [cache.get(key) for key in ("other", "turn 1", "turn 2")] == ["kept", None, "new"]
