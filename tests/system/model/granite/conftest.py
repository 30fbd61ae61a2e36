import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def granite():
    with Server.granite() as server:
        yield server.wait_ready()
