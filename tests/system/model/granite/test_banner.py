import re


def test_the_banner_gives_the_size_of_the_kv_cache(granite):
    granite.http.get("/health")  # The banner is written in the turn of the loop that made it ready.
    # 2 GiB, at 28 layers of 4 heads of 64 numbers, for keys and values in float32.
    assert abs(int(re.search(r"KV cache    (\d+) tokens", granite.log)[1]) - 2**31 / (28 * 4 * 64 * 8)) < 32
