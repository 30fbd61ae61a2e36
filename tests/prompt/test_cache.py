from app.prompt.cache import IdCache


def test_what_is_in_use_stays_and_the_rest_goes():
    cache = IdCache(10_000)
    cache.put("in use", (1,))
    texts = [str(number) for number in range(1000)]
    for text in texts:
        cache.put(text, (2,))
        assert cache.get_all(["in use"]) == [(1,)]
    assert 0 < sum(ids is not None for ids in cache.get_all(texts)) < 60


def test_one_huge_text_evicts_nothing():
    cache = IdCache(10_000)
    cache.put("small", (1,))
    cache.put("x" * 9000, (2,))
    assert cache.get_all(["small", "x" * 9000]) == [(1,), None]
