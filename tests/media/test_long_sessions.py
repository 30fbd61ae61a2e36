"""Images in a history that is longer than the context."""

from tests.media.support import ANSWER, Messages, Responses, last_ids, last_request
from tests.support.pictures import plain, text, user
from tests.support.replay import say

FILLER = " tide" * 520


def picture(shade):
    """Of a size that no other test has, since those count what the server decodes."""
    return plain(shade, (33, 21))


def turns(protocol, count):
    questions = [user(protocol.image(picture(10 * number)), text(FILLER)) for number in range(count)]
    return [message for question in questions for message in (question, ANSWER)]


def test_truncation_counts_the_images_that_it_keeps(vision):
    reply = Responses().send(vision, *turns(Responses(), 12)[:-1], truncation="auto")
    assert reply.json()["usage"]["input_tokens"] == len(last_ids(vision)) <= 2048 - 16
    assert len(last_request(vision).mm_features) in (2, 3)


def test_a_cleared_result_takes_its_image_along(vision):
    protocol = Messages()
    steps = [
        each for name in "abc" for each in protocol.step(protocol.image(picture(ord(name))), call_id=name)
    ]
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
    edits = {"edits": [edit | {"keep": {"type": "tool_uses", "value": 1}}]}
    reply = protocol.send(vision, user(text("Look.")), *steps, context_management=edits).json()
    assert reply["context_management"]["applied_edits"][0]["cleared_input_tokens"] > 100
    assert len(last_request(vision).mm_features) == 1


def test_the_summary_sees_every_image_and_the_reply_sees_the_newest(vision, monkeypatch):
    stub = vision.core.stub
    monkeypatch.setattr(stub, "answer", lambda ids: say("Grey."))
    stub.received.clear()
    reply = Responses().send(vision, *turns(Responses(), 8)[:-1], context_management=[{"type": "compaction"}])
    assert reply.json()["output"][0]["type"] == "compaction"
    *parts, answering = ([each.identifier for each in request.mm_features or ()] for request in stub.received)
    seen = [image for part in parts for image in part]
    assert len(set(seen)) == 8 and answering == seen[-1:]


def test_a_file_is_fetched_once(vision, web):
    web.pages["/a.png"] = picture(7)
    history = [*turns(Responses(), 6), user({"type": "input_image", "image_url": f"{web.url}/a.png"})]
    assert Responses().send(vision, *history, truncation="auto").status_code == 200
    assert len(web.asked) == 1
