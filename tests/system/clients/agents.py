"""The agents' commands, each set up as docs/clients.md says."""

import json
from pathlib import Path

CONTEXT = 65536
CODEX_CONFIG = """
model = "{model}"
model_provider = "prefrontal"
model_context_window = {context}
show_raw_agent_reasoning = true
web_search = "disabled"
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.prefrontal]
name = "Prefrontal"
base_url = "{url}/v1"
wire_api = "responses"

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
multi_agent = false
goals = false
"""


def claude_code(server, installed, run, *flags, **more_variables):
    """A function that runs it with further arguments, and returns its answer."""
    models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))]
    switches = [
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        *("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"),
    ]
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        **dict.fromkeys(models, server.model),
        **dict.fromkeys(switches, "1"),
        **more_variables,
    }
    command = [installed("claude-code") / "claude", *flags, "--output-format", "json", "--print"]
    return lambda *arguments: json.loads(run(*command, *arguments, **variables))["result"]


def codex(server, installed, run, home, *flags):
    """The same for Codex."""
    (home / ".codex").mkdir()
    config = CODEX_CONFIG.format(model=server.model, url=server.url, context=CONTEXT)
    (home / ".codex/config.toml").write_text(config)
    command = [installed("codex") / "codex", "exec", "--skip-git-repo-check", *flags]
    return lambda *arguments: run(*command, *arguments).strip()


def agents_sdk(server, installed, run, protocol, delivery, memory, tools, *questions):
    """The answers of a session with these questions."""
    command = [installed("agents-sdk") / "python", Path(__file__).with_name("scripts") / "with_agents_sdk.py"]
    arguments = [server.url, server.model, protocol, delivery, memory, ",".join(tools), *questions]
    return json.loads(run(*command, *arguments))
