"""The cases for Qwen's XML, on the real engine. The default tests run them on the stub."""

import pytest

from tests.conformance.checker import CASES, check_case
from tests.support.server import Server
from tests.support.templates import XML_TEMPLATE

pytestmark = pytest.mark.slow
XML_CASES = [case for case in CASES if case["server"] == "xml"]


@pytest.fixture(scope="module")
def server():
    with Server.replay("--max-num-seqs", 4, *XML_TEMPLATE) as server:
        yield server.wait_ready()


@pytest.mark.parametrize("case", XML_CASES, ids=[case["name"] for case in XML_CASES])
def test_case(server, case):
    check_case(server.port, server.model, case)
