"""Requests generated from our OpenAPI description, valid and not, against the real small model."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.binaries import install
from tests.support.server import Server, environment
from tests.support.templates import SMOLLM2

pytestmark = pytest.mark.slow


def test_no_server_error_and_no_restart(tmp_path):
    program = Path(install(tmp_path / "env", "schemathesis")).with_name("schemathesis")
    # Few tokens and few choices keep a CPU quick, and any model name would otherwise end in a 404.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict) and isinstance(case.body.get('model'), str):\n"
        f"        case.body['model'] = {SMOLLM2!r}\n"
        # One token is too few for a summary.
        "@schemathesis.check\n"
        "def only_summaries_fail(context, response, case):\n"
        "    assert response.status_code < 500 or 'did not finish its summary' in response.text\n"
    )
    flags = (
        "--max-model-len",
        512,
        "--max-num-seqs",
        4,
        "--override-generation-config",
        '{"max_new_tokens": 1}',
        "--store",
        tmp_path / "responses.db",
    )
    with Server(SMOLLM2, "--device", "cpu", *flags, env=environment(OMP_NUM_THREADS="1")) as server:
        server.wait_ready()
        command = [
            program,
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            "only_summaries_fail",
            "--seed",
            "7",
        ]
        command += [
            "--max-examples",
            "25",
            "--request-timeout",
            "120",
            "--suppress-health-check",
            "all",
        ]
        result = subprocess.run(command, cwd=tmp_path, env={"SCHEMATHESIS_HOOKS": "hooks"}, timeout=1800)
        statuses = Counter(
            line["status"] for line in server.request_log if line.get("error") != "compaction_failed"
        )
        print(dict(statuses))
        assert result.returncode == 0, server.log
        assert statuses[200] > 100 and max(statuses) < 500
        assert server.metric("prefrontal_engine_restarts_total") == 0
