import pytest

from tests.gpu.cuda_platform.stub_driver import build_driver


@pytest.fixture(scope="session")
def with_driver(tmp_path_factory):
    """The environment of a process that finds two GPUs."""
    return build_driver(tmp_path_factory.mktemp("driver"))
