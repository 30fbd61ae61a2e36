import pytest

from tests.context.agent_histories import CONTEXT, Messages, Model, Responses


@pytest.fixture
def server(xml, monkeypatch):
    """The server with Qwen3.6's template, with a small context."""
    monkeypatch.setattr(xml.core.service.serving()[1], "max_model_len", CONTEXT)
    return xml


@pytest.fixture
def model(server, monkeypatch):
    monkeypatch.setattr(server.core.stub, "answer", model := Model(server))
    return model


@pytest.fixture(params=[Responses, Messages])
def protocol(request):
    return request.param()
