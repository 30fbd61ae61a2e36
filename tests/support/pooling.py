"""Local servers for pooling models, over the stub engine."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

from huggingface_hub import snapshot_download
from vllm import ModelRegistry
from vllm.model_executor.models import bert

from tests.support.local_server import LocalServer
from tests.support.templates import CROSS_ENCODER, EMBEDDER

# Left to itself, vLLM starts a Python to look at each architecture, which takes half a minute.
ModelRegistry.register_model("BertModel", bert.BertEmbeddingModel)
ModelRegistry.register_model("BertForSequenceClassification", bert.BertForSequenceClassification)

_LABELS = {"0": "bad", "1": "fair", "2": "good"}
# Each is a real model, and changes to its config.json.
_KINDS = {
    "embedder": (EMBEDDER, {}),
    "matryoshka": (EMBEDDER, {"matryoshka_dimensions": [32, 64, 384]}),
    "reranker": (CROSS_ENCODER, {}),
    "joiner": (CROSS_ENCODER, {"use_sep_token": False}),
    "classifier": (CROSS_ENCODER, {"id2label": _LABELS, "label2id": None}),
}
_FOLDER = tempfile.TemporaryDirectory()


def pooling_server(kind, *flags, server_class=LocalServer, **options):
    """The model is served under the name `kind`."""
    with mock.patch("app.generation.served_model.Compiler"):
        return server_class("--served-model-name", kind, *flags, model=_model(kind), **options)


def received(server, count):
    """vLLM's requests for the latest sequences."""
    return list(server.core.stub.received)[-count:]


def prompts(server, count=1):
    return [request.prompt_token_ids.tolist() for request in received(server, count)]


def refusal(server, path, status=400, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


@cache
def _model(kind):
    name, changes = _KINDS[kind]
    source = snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns=["o*/*"])
    folder = shutil.copytree(source, Path(_FOLDER.name, kind), ignore=shutil.ignore_patterns("*.safetensors"))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder)
