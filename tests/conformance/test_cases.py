from pathlib import Path

import pytest
import yaml

from tests.conformance.checker import check_case

CASES = [
    case
    for file in sorted(Path(__file__).parent.glob("*.yaml"))
    for case in yaml.safe_load(file.read_bytes())
]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, request):
    server = request.getfixturevalue(case["server"])
    check_case(server.port, server.model, case)
