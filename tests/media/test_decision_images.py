"""Images in the input and in the questions of `/v1/decisions`."""

from unittest import mock

from tests.support.decisions import DECISIONS, answering, predicate, prompts_of
from tests.support.pictures import plain, responses_image, user


def about_images(server, shade, count):
    script = {"type": "input_text", "text": answering(server, {" Yes": 0.7, " No": 0.3})}
    questions = [predicate([script])] * count + [predicate([responses_image(plain(shade + 1)), script])]
    return {"input": [user(responses_image(plain(shade)))], "questions": questions}


def test_the_inputs_image_is_decoded_once_and_a_questions_is_its_own(vision, decoded):
    stub = vision.core.stub
    stub.received.clear()
    answers = vision.post(DECISIONS, **about_images(vision, 201, 2))["answers"]
    assert [round(each["probability"], 3) for each in answers] == [0.7] * 3
    assert [len(each.mm_features) for each in stub.received] == [1, 1, 2]
    assert decoded.call_count == 2
    assert all(prompt.endswith("\nAssistant:") for prompt in prompts_of(vision))


def test_an_engine_that_keeps_no_tensors_has_one_copy_at_a_time(vision):
    # An image has 3 MiB of tensors.
    with (
        mock.patch.object(vision.core.model.media, "is_cached_in_engine", False),
        mock.patch.dict(vars(vision.core.service.settings), max_queued_tensor_bytes=2**25),
    ):
        assert len(vision.post(DECISIONS, **about_images(vision, 203, 20))["answers"]) == 21
    assert vision.is_idle()
