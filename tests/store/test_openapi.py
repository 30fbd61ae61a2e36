import jsonschema

from tests.support.protocols import RESPONSES
from tests.support.replay import say
from tests.support.stores import CONVERSATIONS, ENDLESS


def test_every_route_of_the_store_is_described(server):
    spec, ids, called = server.http.get("/openapi.json").json(), {}, set()

    def call(method, path, body=None):
        reply = server.http.request(method, path.format(**ids), json=body).json()
        operation = spec["paths"][path][method]
        for described, value in (
            (operation.get("requestBody"), body),
            (operation["responses"]["200"], reply),
        ):
            if value is not None:
                schema = described["content"]["application/json"]["schema"]
                jsonschema.validate(value, schema | {"components": spec["components"]})
        called.add((method, path))
        return reply

    response, conversation = RESPONSES + "/{response_id}", CONVERSATIONS + "/{conversation_id}"
    items, item = conversation + "/items", conversation + "/items/{item_id}"
    ids["conversation_id"] = call("post", CONVERSATIONS, {"metadata": {"room": "hall"}})["id"]
    ids["item_id"] = call("post", items, {"items": [{"role": "user", "content": ENDLESS}]})["first_id"]
    fields = {"conversation": ids["conversation_id"], "background": True}
    ids["response_id"] = call("post", RESPONSES, fields)["id"]
    call("post", response + "/cancel")
    for route in ("/input_tokens", "/render", "/compact"):
        call("post", RESPONSES + route, {"input": say("</think>Hello.")})
    call("post", conversation, {"metadata": {}})
    for path in (response, response + "/input_items", conversation, items, item):
        call("get", path)
    for path in (response, item, conversation):
        call("delete", path)
    ours = [path for path in spec["paths"] if path.startswith((RESPONSES, CONVERSATIONS))]
    assert called == {(method, path) for path in ours for method in spec["paths"][path]}
