from unittest import mock

import pytest

from tests.conftest import local_server
from tests.media.support import VISION, Chat, Messages, Responses, WebServer
from tests.support.client import KEYS


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="package")
def vision(folder, tmp_path_factory):
    flags = [
        *("--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder),
        *("--api-key", KEYS["ada"], KEYS["unnamed"]),
        *("--store", tmp_path_factory.mktemp("store") / "responses.db"),
    ]
    with local_server(*flags, key=KEYS["ada"], **VISION) as server:
        yield server


@pytest.fixture
def processor(vision):
    return vision.core.model.checkpoint.media_processor


@pytest.fixture
def decoded(processor):
    decoder = processor.decoders["image"]
    with mock.patch.object(decoder, "decode", wraps=decoder.decode) as spy:
        yield spy


@pytest.fixture(params=[Chat, Responses, Messages])
def protocol(request):
    return request.param()


@pytest.fixture
def web():
    with WebServer() as server:
        yield server
