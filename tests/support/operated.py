"""A local server as a fleet runs it: with adapters, a KV connector, a profiler, and keys of each kind."""

from types import SimpleNamespace

from vllm.config import LoRAConfig

from app.engine.client.checkpoint import LoraSupport
from tests.support.local_server import LocalServer

PLAIN = {"authorization": "Bearer sk-plain"}
PROXY = {"authorization": "Bearer sk-proxy"}


def operated_server(tmp_path_factory, *flags):
    """Its client holds the admin key."""
    key_file = tmp_path_factory.mktemp("keys") / "keys"
    key_file.write_text("sk-admin admin\nsk-plain\nsk-proxy kv_transfer\n")
    server = LocalServer("--api-key-file", key_file, *flags, key="sk-admin")
    enable_lora(server)
    checkpoint = server.core.model.checkpoint
    checkpoint.kv_connectors = ["NixlConnector"]
    checkpoint.has_profiler = True
    return server


def enable_lora(server):
    config = SimpleNamespace(
        lora_config=LoRAConfig(max_loras=2), parallel_config=server.core.config.parallel_config
    )
    server.core.model.checkpoint.lora = LoraSupport(config)
