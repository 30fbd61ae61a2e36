import pytest

from tests.support.operated import operated_server


@pytest.fixture(scope="package")
def operated(tmp_path_factory):
    with operated_server(tmp_path_factory, "--store", tmp_path_factory.mktemp("store") / "db") as server:
        yield server
