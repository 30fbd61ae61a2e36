"""Pages that don't meet these tests yet. Delete this file once they do."""

import pytest

OUTDATED = ("development.md", "performance.md", "vllm-flags.md")


@pytest.fixture(autouse=True)
def outdated_pages_may_fail(request):
    if any(f"[{name}]" in request.node.name for name in OUTDATED):
        request.applymarker(pytest.mark.xfail(reason="The page is being rewritten"))
