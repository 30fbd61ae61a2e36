"""The agents' commands. Those that `prefrontal connect` knows are set up from its output."""

import json
import os
import subprocess
import sys
from pathlib import Path

CONTEXT = 65536
# The user's own file, beneath the profile. It keeps Codex to the project and the server.
CODEX_CONFIG = """
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
multi_agent = false
goals = false
"""


def settings_for(agent, server):
    """What `prefrontal connect` prints."""
    command = [Path(sys.executable).with_name("prefrontal"), "connect", agent, server.url]
    env = os.environ | {"no_proxy": "*", "VLLM_API_KEY": "", "PREFRONTAL_API_KEY": ""} | _key_of(server)
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def _key_of(server):
    key = server.http.headers.get("authorization", "").removeprefix("Bearer ")
    return {"PREFRONTAL_API_KEY": key} if key else {}


def claude_code(server, installed, run, *flags, **more_variables):
    """A function that runs it with further arguments, and returns its answer."""
    switches = ["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"]
    variables = dict.fromkeys(switches, "1") | more_variables
    shell = ["sh", "-c", f'{settings_for("claude", server)}exec env "$@"', "sh"]
    shell += [f"{name}={value}" for name, value in variables.items()]
    command = [*shell, installed("claude-code") / "claude", *flags, "--output-format", "json", "--print"]
    return lambda *arguments: json.loads(run(*command, *arguments, **_key_of(server)))["result"]


def codex(server, installed, run, home, *flags):
    """The same for Codex."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG)
    (home / ".codex/prefrontal.config.toml").write_text(settings_for("codex", server))
    command = [installed("codex") / "codex", "exec", "--profile", "prefrontal", "--skip-git-repo-check"]
    return lambda *arguments: run(*command, *flags, *arguments, **_key_of(server)).strip()


def opencode(server, installed, run, home):
    """The same for opencode."""
    (home / "prefrontal.json").write_text(settings_for("opencode", server))
    switches = [f"OPENCODE_DISABLE_{each}" for each in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")]
    variables = dict.fromkeys(switches, "1") | {"OPENCODE_CONFIG": str(home / "prefrontal.json")}
    # Given a title, it doesn't ask the model for one.
    command = [installed("opencode") / "opencode", "run", "--title", "Test"]
    return lambda *arguments: run(*command, *arguments, **variables, **_key_of(server)).strip()


def agents_sdk(server, installed, run, protocol, delivery, memory, tools, *questions):
    """The answers of a session with these questions."""
    command = [installed("agents-sdk") / "python", Path(__file__).with_name("scripts") / "with_agents_sdk.py"]
    arguments = [server.url, server.model, protocol, delivery, memory, ",".join(tools), *questions]
    return json.loads(run(*command, *arguments))
