import pytest

pytest.register_assert_rewrite("tests.gpu.serving.harness")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where a module's checkpoint lies."""
    return tmp_path_factory.mktemp("model")
