import pytest

from app.errors import StartupError
from app.keys import find_key, load_keys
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
