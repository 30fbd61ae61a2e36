import pytest

from tests.conformance.checker import CASES, check_case


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, request):
    server = request.getfixturevalue(case["server"])
    check_case(server.port, server.model, case)
