"""Images beside what routers and operators use."""

from unittest import mock

import pytest

from tests.support.chat import CHAT
from tests.support.pictures import chat_image, plain, text, user
from tests.support.sidecar import decode_leg, prefill_leg


def asking(*shades):
    return {"messages": [user(*(chat_image(plain(shade)) for shade in shades), text("Which?"))]}


@pytest.mark.slow
@pytest.mark.parametrize(("shade", "adjusted"), [(30, None), (31, "kv_transfer_params=recomputed")])
def test_a_decode_leg_takes_only_the_blocks_of_its_own_image(vision, monkeypatch, shade, adjusted):
    monkeypatch.setattr("app.generation.service.check_leg", lambda *_: None)
    first = vision.post(CHAT, **prefill_leg(CHAT, asking(30)))
    reply = vision.http.post(CHAT, json=decode_leg(asking(shade), first))
    assert reply.headers.get("x-request-adjusted") == adjusted


def test_a_logged_request_names_its_image_and_keeps_the_mark_secret(vision, monkeypatch):
    service = vision.core.service
    monkeypatch.setattr(
        service, "settings", service.settings.model_copy(update={"enable_log_requests": True})
    )
    with mock.patch("app.api.replies.content_log.log_request") as log:
        vision.post(CHAT, **asking(50))
    assert log.call_args.args[0]["prompts"] == ["user: [image]\nWhich?"]
