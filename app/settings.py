"""Every setting of ours. Each is a flag and a `PREFRONTAL_*` variable; the flag wins."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _words(value: Any) -> Any:
    """A list is given as several words, as one text with commas or spaces, or in vLLM's way, as JSON."""
    text = " ".join(map(str, value)) if isinstance(value, list) else value
    if text.lstrip().startswith("["):
        text = re.sub(r"""[\[\]"']""", " ", text)
    return text.replace(",", " ").split()


Words = Annotated[list[str], NoDecode, BeforeValidator(_words)]
# Unlike `Words`, an item given as a flag is taken whole.
Items = Annotated[list[str], NoDecode, BeforeValidator(lambda v: v if isinstance(v, list) else _words(v))]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]


def _setting(group: str, default: Any, description: str, **rules: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **rules)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="PREFRONTAL_", env_ignore_empty=True, validate_default=False, frozen=True
    )

    model: str | None = _setting("model", None, "a Hugging Face name or a folder, in place of MODEL")
    served_model_name: Items = _setting("model", [], "the names that clients use (default: MODEL)")
    device: Literal["auto", "cuda", "cpu"] = _setting(
        "model", "auto", "auto falls back to the CPU when there is no GPU; cuda fails instead"
    )
    chat_template: str | None = _setting("model", None, "a template file, or the template itself")
    default_chat_template_kwargs: Annotated[Json[dict[str, Any]], NoDecode] = _setting(
        "model", {}, "template variables for every request, as a JSON object"
    )
    reasoning_parser: str | None = _setting("model", None, "overrides the detected reasoning format")
    tool_call_parser: str | None = _setting("model", None, "overrides the detected call format")
    trust_control_tokens: bool = _setting("model", False, "let special tokens in messages act as such")
    logits_processor: Items = _setting(
        "model", [], "NAME=module:object, a processor that requests may choose"
    )

    default_thinking: Literal["on", "off", "model"] = _setting(
        "thinking", "model", "what a request that doesn't say gets"
    )
    reasoning_field: Literal["reasoning_content", "reasoning", "both"] = _setting(
        "thinking", "reasoning_content", "the name under which chat replies carry reasoning"
    )
    effort_budgets: Annotated[Json[dict[Effort, Annotated[int, Field(ge=-1)]]], NoDecode] = _setting(
        "thinking", {}, 'budgets for efforts, over {"minimal": 256, "low": 1024, "medium": 4096}; -1 is none'
    )
    max_thinking_tokens: int | None = _setting("thinking", None, "caps every thinking budget", ge=0)
    answer_reserve: int = _setting(
        "thinking", 1024, "the most tokens of a request's limit kept for the answer; 0 is off", ge=0
    )
    content_fallback: Literal["on", "off"] = _setting(
        "thinking", "on", "answer with the last line of the reasoning when there is nothing else"
    )

    host: str = _setting("server", "127.0.0.1", "the address to listen on")
    port: int = _setting("server", 8000, "the port to listen on", ge=0, le=65535)
    root_path: str = _setting("server", "", "the path prefix that a proxy in front strips")
    api_server_count: int = _setting("server", 1, "front-end processes on the one engine", ge=1)
    headless: bool = _setting("server", False, "run engines alone, for a front-end on another node")
    shutdown_timeout: float = _setting("server", 45, "seconds that replies get to finish on SIGTERM", ge=0)
    engine_stall_timeout: float | None = _setting(
        "server", None, "seconds of silence after which the engine is restarted (60; 900 on a CPU)", gt=0
    )
    max_engine_restarts: int = _setting("server", 5, "restarts in a row before the process exits", ge=0)
    sse_keep_alive_interval: float = _setting(
        "server", 15, "seconds of silence after which a stream gets a comment; 0 is off", ge=0
    )
    access_log: bool = _setting("server", True, "write one JSON line for each request to standard output")
    log_tracebacks: bool = _setting("server", False, "log tracebacks, which may quote a request")

    max_n: int = _setting("limits", 128, "the most choices, if the scheduler's limit can't be read", ge=1)
    max_num_queued_reqs: int = _setting("limits", 4096, "the most sequences running or waiting", ge=1)
    max_num_queued_tokens: int = _setting("limits", 2**24, "the most prompt tokens awaiting prefill", ge=1)
    max_body_bytes: int = _setting("limits", 2**25, "the largest request body", ge=1)
    max_stream_buffer_bytes: int = _setting(
        "limits", 2**23, "unread bytes at which a stream is dropped", ge=1
    )
    client_timeout: float = _setting(
        "limits", 30, "seconds after which a client that stopped reading or sending is dropped", gt=0
    )

    api_key: Items = _setting("access", [], "keys that clients must present (also VLLM_API_KEY)", repr=False)
    api_key_file: str | None = _setting("access", None, "lines of: KEY [name=NAME] [max_sequences=N]")
    isolate_prefix_cache: bool = _setting("access", False, "keep each key's prefix-cache entries apart")
    allowed_origins: Words = _setting("access", [], "origins that browsers may call from (CORS)")
    allowed_methods: Words = _setting("access", ["*"], "methods allowed to those origins")
    allowed_headers: Words = _setting("access", ["*"], "headers allowed to those origins")
    allow_credentials: bool = _setting("access", False, "allow credentials from those origins")
    ssl_certfile: str | None = _setting("access", None, "serve TLS with this certificate")
    ssl_keyfile: str | None = _setting("access", None, "the certificate's private key")
    ssl_ca_certs: str | None = _setting("access", None, "authorities for client certificates")
    ssl_cert_reqs: int = _setting(
        "access", 0, "client certificates: 0 no, 1 optional, 2 required", ge=0, le=2
    )
    ssl_ciphers: str | None = _setting("access", None, "an OpenSSL cipher list, for TLS 1.2")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any) -> Any:
        # Kubernetes sets PREFRONTAL_PORT=tcp://... in every pod beside a Service named prefrontal.
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port
