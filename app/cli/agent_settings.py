"""The settings that point each coding agent at a server, in that agent's own format.

A model's name comes from the server, so every value is quoted for the format. A key is never written: the
settings name the variable that holds it.
"""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from app.check.checked_model import SeenCard

_PROVIDER = "prefrontal"
# Claude Code asks for each of these by a name of Anthropic's, unless it is told another.
_CLAUDE_TIERS = ("FABLE", "OPUS", "SONNET", "HAIKU")
# Claude Code compacts when only its limit for a reply, and this margin, are left of the context.
_CLAUDE_MARGIN = 13_000
_CLAUDE_MIN_CONTEXT = 65_536
# What Claude Code and opencode ask for when they are told nothing.
_MAX_REPLY_TOKENS = 32_000
# How much of a tool's output opencode keeps when it is told nothing.
_OPENCODE_OUTPUT_BYTES = 50 * 1024
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class ServerFacts:
    """What the settings are made from."""

    # Without `/v1` or a trailing slash.
    url: str
    model: SeenCard
    # All the names and adapters, which share the model's context and abilities.
    names: list[str]
    context: int
    reasons: bool
    has_catalogue: bool
    # The variable from which the agent is to read its key, if it needs one.
    key_variable: str | None

    @property
    def reply_tokens(self) -> int:
        """The limit for one reply. An agent compacts when less than that is left of the context."""
        return min(self.context // 8, _MAX_REPLY_TOKENS)


def claude_settings(server: ServerFacts) -> str:
    """Variables for a POSIX shell."""
    models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in _CLAUDE_TIERS)]
    values = {
        "ANTHROPIC_API_KEY": "",  # The user's key for Anthropic would be sent to this server.
        "ANTHROPIC_BASE_URL": server.url,
        **dict.fromkeys(models, server.model.id),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(_context_for_claude(server)),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # With an empty token it would send the user's login, so the shell stops here if the variable is unset.
    token = f'"${{{server.key_variable}:?set it to your key}}"' if server.key_variable else "none"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join([f"export ANTHROPIC_AUTH_TOKEN={token}", *lines])


def _context_for_claude(server: ServerFacts) -> int:
    """The context that Claude Code is told, which is more than the true one if that is small.

    Its margin would leave hardly more than its own prompt, and it would compact at every step and give up.
    So it is told the size at which it compacts at three quarters of the true one.
    """
    if server.context >= _CLAUDE_MIN_CONTEXT:
        return server.context
    return server.context * 3 // 4 + server.reply_tokens + _CLAUDE_MARGIN


def codex_settings(server: ServerFacts) -> str:
    """A TOML file. The rest reaches Codex through the catalogue, and so follows the server's flags."""
    top: dict[str, object] = {
        "model": server.model.id,
        "model_provider": _PROVIDER,
        "show_raw_agent_reasoning": True,
        "web_search": "disabled",
    }
    provider: dict[str, object] = {"name": "Prefrontal", "base_url": f"{server.url}/v1"}
    provider["wire_api"] = "responses"
    if server.has_catalogue:
        provider["model_catalog_url"] = f"{server.url}/v1/models"
        # The server then writes the summary, from the cached prefix and however long the history is.
        provider["capabilities.remote_compaction"] = "v2"
    else:
        top["model_context_window"] = server.context
    if server.key_variable:
        provider["env_key"] = server.key_variable
    return f"{_toml_pairs(top)}\n\n[model_providers.{_PROVIDER}]\n{_toml_pairs(provider)}"


def _toml_pairs(values: dict[str, object]) -> str:
    """The lines of a table, in ASCII. JSON's scalars are TOML's, but for its escapes of other characters."""
    pairs = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
    return re.sub(r"[^ -~\n]", lambda found: f"\\U{ord(found[0]):08x}", "\n".join(pairs))


def opencode_settings(server: ServerFacts) -> str:
    """A JSON file."""
    media = [each for each in server.model.input_modalities if each != "text"]
    abilities = {
        "tool_call": True,
        "reasoning": server.reasons,
        "attachment": bool(media),
        "modalities": {"input": ["text", *media], "output": ["text"]},
        # It compacts when a reply would pass `input`, and doesn't count the newest results. So they get room.
        "limit": {
            "context": server.context,
            "input": server.context - server.reply_tokens,
            "output": server.reply_tokens,
        },
    }
    options = {"baseURL": f"{server.url}/v1"}
    if server.key_variable:
        options["apiKey"] = f"{{env:{server.key_variable}}}"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Prefrontal",
        "options": options,
        "models": dict.fromkeys(server.names, abilities),
    }
    chosen = f"{_PROVIDER}/{server.model.id}"
    config = {
        "model": chosen,
        "small_model": chosen,
        # That is a sixteenth of the context in prose, and more than twice as much in figures.
        "tool_output": {"max_bytes": min(server.context // 4, _OPENCODE_OUTPUT_BYTES)},
        "provider": {_PROVIDER: provider},
    }
    text = json.dumps(config, indent=2)
    # opencode replaces `{env:NAME}` and `{file:PATH}` anywhere in the file's text, before it reads the JSON.
    key_line = f'"apiKey": {json.dumps(options.get("apiKey"))}'
    return "\n".join(
        line if line.strip() == key_line else _JSON_STRING.sub(_without_braces, line)
        for line in text.split("\n")
    )


def _without_braces(string: re.Match[str]) -> str:
    return string[0].replace("{", "\\u007b")


@dataclass(frozen=True)
class Agent:
    """A coding agent that `prefrontal connect` can set up."""

    name: str
    settings: Callable[[ServerFacts], str]
    usage: str
    # Below this, its own prompt and tools leave too little room to work in.
    min_context: int
    # The variable in which it takes a private certificate authority.
    ca_variable: str = "NODE_EXTRA_CA_CERTS"


AGENTS = {
    "claude": Agent(
        "Claude Code",
        claude_settings,
        'Set these in your shell with eval "$(prefrontal connect claude ...)", and run claude there.',
        min_context=_CLAUDE_MIN_CONTEXT,
    ),
    "codex": Agent(
        "Codex",
        codex_settings,
        f"Save this as ~/.codex/{_PROVIDER}.config.toml, and run codex --profile {_PROVIDER}.",
        min_context=16_384,
        ca_variable="CODEX_CA_CERTIFICATE",
    ),
    "opencode": Agent(
        "opencode",
        opencode_settings,
        "Save this as opencode.json in your project, or in a file that OPENCODE_CONFIG names.",
        min_context=32_768,
    ),
}
