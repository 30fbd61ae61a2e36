import pytest

from tests.support.cpu_engine import stop_engine


@pytest.fixture(scope="package", autouse=True)
def engine():
    yield
    stop_engine()
