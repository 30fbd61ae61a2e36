"""What must hold for exact histories under every real template, in every protocol."""

import random

import pytest

from tests.prompt.samples import ALL_TEMPLATES
from tests.rollouts.tool_loops import TOOLS, TemplateModel, run_loop
from tests.support.agents import AGENTS
from tests.support.templates import template_path


@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_each_prompt_is_the_last_with_its_reply_and_then_what_the_template_writes(name, tmp_path):
    model, rng = TemplateModel(template_path(name).read_text(), tmp_path), random.Random(name)
    with model.serve() as server:
        for agent in AGENTS:
            run_loop(model, server, agent(server, TOOLS), rng)
        run_loop(model, server, rng.choice(AGENTS)(server), rng, turns=3)
