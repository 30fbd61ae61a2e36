import pytest

from app.errors import StartupError
from app.keys import KeyRegistry, find_key, is_half_written, load_keys
from app.settings import Settings


def from_file(tmp_path, data):
    (tmp_path / "keys").write_bytes(data)
    return load_keys(Settings(api_key_file=str(tmp_path / "keys")))


@pytest.mark.parametrize(
    "data",
    [
        b"k=1# name=ada max_sequences=3\nk2",
        b"\xef\xbb\xbf# team\r\n\r\n  k=1#\tmax_sequences=3  name=ada # hers\r\nk2 \r\n\r\n",
    ],
)
def test_a_key_file_as_people_save_it(tmp_path, data):
    keys = from_file(tmp_path, data)
    found = [find_key(keys, secret) for secret in (b"k=1#", b"k2", b"")]
    assert [key and (key.name, key.max_sequences) for key in found] == [("ada", 3), ("key-2", None), None]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"k\nsecret ada", "line 2"),
        (b"name=ada", "line 1"),
        (b"# none", "no key"),
        ("k".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause_but_no_key(tmp_path, data, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        from_file(tmp_path, data)
    assert "secret" not in str(raised.value)


def test_an_empty_key_does_not_open_the_server():
    with pytest.raises(StartupError, match="empty"):
        load_keys(Settings(api_key=[""]))


def test_vllms_variable_is_read(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert find_key(load_keys(Settings()), b"k")


def test_without_priorities_a_client_chooses_its_own(tmp_path):
    assert find_key(from_file(tmp_path, b"k admin"), b"k").granted_priority(-9) == -9


def test_a_revoked_keys_index_is_kept_for_it_until_no_other_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("app.keys.SPARE_KEYS", 1)
    registry = KeyRegistry(Settings(api_key_file="keys"), from_file(tmp_path, b"a\nb"))

    def indexes(data):
        return [key.index for key in registry.keys_for(data).values()]

    assert [indexes(data) for data in (b"c\nb", b"b\na", b"d\nb\na")] == [[3, 2], [2, 1], [3, 2, 1]]
    with pytest.raises(StartupError, match="restart"):
        indexes(b"a\nb\nc\nd")


@pytest.mark.parametrize(
    ("earlier", "data", "is_cut"),
    [
        (b"sk-a admin\n", b"sk-a", True),
        (b"sk-a admin\n", b"sk-a\n", False),
        (b"sk-a admin", b"sk-a", False),
        (b"sk-a admin", b"sk-", True),
        (b"sk-1\nsk-12\n", b"sk-1", False),
        (b"sk-a\n", b"sk-b", False),
    ],
)
def test_a_last_line_without_a_line_break(earlier, data, is_cut):
    assert is_half_written(data, earlier) == is_cut


def owners(keys):
    """For each key in turn, the first key whose cache it shares. 0 is the cache that has no salt."""
    found = [b"", *(key.cache_owner for key in keys.values())]
    return [found.index(owner) for owner in found[1:]]


@pytest.mark.parametrize(
    ("lines", "isolates", "expected"),
    [
        ("a", None, [0]),
        ("a", True, [1]),
        ("a\nb", None, [1, 2]),
        ("a group=x\nb\nc group=x name=c\nd group=7\nx", None, [1, 2, 1, 4, 5]),
        ("a group=x\nb", False, [0, 0]),
    ],
)
def test_several_keys_have_their_own_caches(tmp_path, lines, isolates, expected):
    (tmp_path / "keys").write_text(lines)
    settings = Settings(api_key_file=str(tmp_path / "keys"), isolate_prefix_cache=isolates)
    assert owners(load_keys(settings)) == expected


@pytest.mark.parametrize("later", [b"a\nb\n", b"b\n"])
def test_a_later_key_does_not_get_a_lone_keys_cache(tmp_path, later):
    first = from_file(tmp_path, b"a\n")
    keys = KeyRegistry(Settings(api_key_file="keys"), first).keys_for(later)
    assert find_key(keys, b"b").cache_owner not in (b"", *(key.cache_owner for key in first.values()))
