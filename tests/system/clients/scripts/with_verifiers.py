"""Collects a rollout with verifiers, and prints its branches: URL MODEL TOKENIZER CLIENT MESSAGE...

CLIENT is `eval`, or else the name of the renderer for the training client.
"""

import asyncio
import json
import sys
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.runtimes.subprocess import SubprocessRuntime

url, model, tokenizer, client_name, *messages = sys.argv[1:]


async def in_this_python(runtime, script, env=None, *, activate=True):
    """verifiers would have uv download its harness's packages, which are all installed here."""
    program = Path("harness.py").resolve()
    program.write_text(script)
    return [sys.executable, str(program)]


async def main():
    client = {"type": "eval", "base_url": f"{url}/v1", "api_key_var": "SERVER_KEY"}
    if client_name != "eval":
        client |= {"type": "train", "renderer_model_name": tokenizer, "renderer": {"name": client_name}}
    config = vf.AgentConfig(
        model=model,
        client=client,
        harness={"id": "null"},
        runtime={"type": "subprocess"},
        sampling={"temperature": 1, "max_tokens": 24, "seed": 1},
    )
    async with vf.Agent(config) as agent, agent.interaction(vf.Task(vf.TaskData())) as interaction:
        for message in messages:
            await interaction.turn(message)
            assert not interaction.trace.last_error, interaction.trace.last_error
    trace = interaction.trace
    branches = [
        {"ids": branch.token_ids, "sampled": branch.sampled_mask, "logprobs": branch.logprobs}
        for branch in trace.branches
    ]
    print(json.dumps({"replies": [each.content for each in trace.assistant_messages], "branches": branches}))


SubprocessRuntime.prepare_uv_script = in_this_python
asyncio.run(main())
