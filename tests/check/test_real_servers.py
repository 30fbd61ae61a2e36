"""The command itself, on real servers that are still loading when it starts."""

import json
import subprocess

import pytest

from tests.support.server import COMMAND, Server, environment
from tests.support.templates import SMOLLM2

pytestmark = pytest.mark.slow

ON_CPU = ("--device", "cpu", "--dtype", "float32", "--max-num-seqs", 4)
ALWAYS_THINKS = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}{# </think> #}"
)
NO_THINKING = {"thinking-switch", "thinking-budget", "thinking-hidden", "json-thinking"}


def check(server):
    """The exit status, and the names of the checks by their status."""
    with server:
        command = [COMMAND, "check", server.url, "--json", "--wait", "15m", "--timeout", "15m"]
        done = subprocess.run(command, env=environment(no_proxy="*"), capture_output=True, text=True)
    print(done.stdout, done.stderr)
    names = {status: set() for status in ("pass", "poor", "skip", "fail")}
    for each in json.loads(done.stdout)["checks"]:
        names[each["status"]].add(each["name"])
    return done.returncode, names


def on_cpu(model, *flags):
    return Server(model, *ON_CPU, *flags, env=environment(OMP_NUM_THREADS="1"))


def test_granite_passes():
    status, names = check(Server.granite())
    assert status == 0 and names["skip"] == {*NO_THINKING, "images"}
    assert {"forced-call", "free-call", "tool-result"} <= names["pass"]


def test_a_model_whose_reasoning_cant_be_switched_off_passes(tmp_path):
    """SmolLM2 never closes the block that this template opens, so only the engine's budget does."""
    (tmp_path / "template.jinja").write_text(ALWAYS_THINKS)
    status, names = check(
        on_cpu(SMOLLM2, "--max-model-len", 512, "--chat-template", tmp_path / "template.jinja")
    )
    assert status == 0 and "thinking-switch" in names["skip"]
    assert {"thinking-budget", "thinking-hidden", "json-thinking"} <= names["pass"] | names["poor"]


def test_smolvlm_passes():
    one_tile = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
    status, names = check(on_cpu("HuggingFaceTB/SmolVLM-256M-Instruct", "--max-model-len", 1024, *one_tile))
    assert status == 0 and "images" in names["pass"]


@pytest.mark.parametrize(
    ("model", "unserved"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {"classify"}),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", {"embeddings"}),
    ],
)
def test_a_pooling_model_passes(model, unserved):
    status, names = check(on_cpu(model))
    assert status == 0 and names["skip"] == unserved and not names["poor"]


def test_the_replay_engine_fails_for_ignoring_grammars():
    status, names = check(Server.replay("--api-server-count", 2, step_ms=20))
    assert status == 1 and names["fail"] == {"json", "forced-call"}
    assert {"disconnect", "restarts"} <= names["pass"]
