"""vLLM's own server tests, against our server. docs/vllm-tests.md describes this."""

import os
import re
from pathlib import Path

import pytest
import yaml

from tests.docs.pages import ROOT, anchors_of
from tests.system.vllm_suite.stand_ins import SETUP, ControlServers, Servers, in_order, matches
from tests.system.vllm_suite.vllm_run import CACHE, Suite

EXCEPTIONS = yaml.safe_load(Path(__file__).with_name("exceptions.yaml").read_text())
_ONLY = re.compile(os.environ.get("VLLM_TESTS", ""))


def entry_for(test, *kinds):
    entries = (entry for kind in kinds for entry in EXCEPTIONS[kind])
    return next((entry for entry in entries if any(matches(each, test) for each in entry["tests"])), None)


def surprises(results, *kinds):
    """The tests that didn't end as the exceptions of these kinds say, with what they printed."""
    found = {}
    for test, failure in results.items():
        entry = entry_for(test, *kinds)
        if entry is None:
            if failure:
                found[test] = f"It fails, and isn't listed:\n{failure}"
        elif not failure:
            found[test] = "It is listed, but passes."
        elif not re.search(entry["fails_with"], _error_lines(failure)):
            found[test] = f"It fails in another way than is listed:\n{failure}"
    return found


def _error_lines(failure):
    """Without the source that pytest shows."""
    return "\n".join(line for line in failure.splitlines() if line.startswith("E "))


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return Suite(tmp_path_factory.mktemp("vllm"), SETUP["paths"], SETUP["left_out"])


def check(suite, servers, choose, *kinds):
    with servers:
        results = suite.run(lambda tests: in_order(filter(_ONLY.search, choose(tests))), servers)
    if _ONLY.pattern and not results:
        pytest.skip("VLLM_TESTS matches none of these tests.")
    assert results
    failures = {test: failure for test, failure in results.items() if failure}
    report = CACHE / f"{type(servers).__name__}.log"
    report.write_text("".join(f"### {test}\n{failure}\n\n" for test, failure in failures.items()))
    print(f"{len(results) - len(failures)} of {len(results)} passed. The failures are in {report}.")
    if found := surprises(results, *kinds):
        pytest.fail("\n\n".join(f"{test}: {what}" for test, what in found.items()), pytrace=False)


@pytest.mark.slow
def test_each_passes_or_is_listed(suite, tmp_path):
    def choose(tests):
        patterns = [each for entries in EXCEPTIONS.values() for entry in entries for each in entry["tests"]]
        unused = [each for each in (*patterns, *SETUP["models"]) if not any(matches(each, t) for t in tests)]
        assert not unused, "vLLM has no such tests"
        chosen = [test for test in tests if not entry_for(test, "not_run")]
        print(f"{len(tests) - len(chosen)} of {len(tests)} are listed as not run.")
        return chosen

    check(suite, Servers(tmp_path), choose, "differences", "stand_ins")


@pytest.mark.slow
def test_vllm_fails_those_blamed_on_a_stand_in(suite, tmp_path):
    def choose(tests):
        return [test for test in tests if entry_for(test, "stand_ins")]

    check(suite, ControlServers(tmp_path), choose, "stand_ins")


@pytest.mark.parametrize("section", [entry["see"] for entry in EXCEPTIONS["differences"]])
def test_each_difference_is_in_the_manual(section):
    page, anchor = section.split("#")
    assert anchor in anchors_of(ROOT / page)
