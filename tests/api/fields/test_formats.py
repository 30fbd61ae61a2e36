"""A schema is enforced or refused, wherever a request puts it."""

import pytest

from app.api.chat.request import ChatRequest
from app.api.completions.request import CompletionRequest
from app.api.messages.request import MessagesRequest
from app.api.responses.request import ResponsesRequest
from app.errors import ApiError

SCHEMA = {"type": "object", "required": ["port"]}
ASK = [{"role": "user", "content": "Go."}]
REQUESTS = {
    "chat": lambda form: ChatRequest(messages=ASK, response_format=form),
    "completions": lambda form: CompletionRequest(prompt="Go.", response_format=form),
    "responses": lambda form: ResponsesRequest(input=ASK, text={"format": form}),
    "messages": lambda form: MessagesRequest(messages=ASK, max_tokens=9, output_config={"format": form}),
}


@pytest.mark.parametrize("protocol", REQUESTS)
@pytest.mark.parametrize("place", [{"schema": SCHEMA}, {"json_schema": {"schema": SCHEMA}}])
def test_a_schema_beside_another_type_is_not_dropped(protocol, place):
    form = REQUESTS[protocol]({"type": "json_object", **place}).task().format
    assert (form.kind, form.value) == ("json_schema", SCHEMA)
    with pytest.raises(ApiError, match="must be json_schema"):
        REQUESTS[protocol]({"type": "text", **place}).task()


@pytest.mark.parametrize("protocol", REQUESTS)
def test_an_empty_schema_asks_for_nothing_and_two_are_refused(protocol):
    assert REQUESTS[protocol]({"type": "json_object", "schema": {}}).task().format.kind == "json_object"
    with pytest.raises(ApiError, match="two schemas"):
        REQUESTS[protocol]({"type": "json_schema", "schema": SCHEMA, "json_schema": {"schema": {}}}).task()
