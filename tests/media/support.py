"""SmolVLM's processor and tokenizer over the stub engine, and a web server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from PIL import Image

from tests.support.pictures import chat_image, messages_image, plain, responses_image, saved, text, user
from tests.support.templates import SMOLVLM

MAX_IMAGES = 3
# Without tiles, an image takes 67 tokens and a few milliseconds.
VISION = {
    "model": SMOLVLM,
    "max_model_len": 2048,
    "mm_device_do_normalize": False,
    "mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}},
    "limit_mm_per_prompt": {"image": MAX_IMAGES},
}
ANSWER = {"role": "assistant", "content": "I see."}


class Chat:
    path, field, image = "/v1/chat/completions", "messages", staticmethod(chat_image)
    count_path = "/tokenize"

    def body(self, history):
        return {"messages": history, "max_tokens": 2}

    def step(self, *result, call_id="a"):
        call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
        answer = {"role": "tool", "tool_call_id": call_id, "content": list(result)}
        return [{"role": "assistant", "tool_calls": [call]}, answer]

    def send(self, server, *history, **fields):
        return server.http.post(self.path, json=self.body(list(history)) | fields)


class Responses(Chat):
    path, field, image = "/v1/responses", "input", staticmethod(responses_image)
    count_path = "/v1/responses/input_tokens"

    def body(self, history):
        return {"input": history, "max_output_tokens": 16}

    def step(self, *result, call_id="a"):
        call = {"type": "function_call", "call_id": call_id, "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": list(result)}]


class Messages(Chat):
    path, image = "/v1/messages", staticmethod(messages_image)
    count_path = "/v1/messages/count_tokens"

    def step(self, *result, call_id="a"):
        use = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": list(result)}
        return [{"role": "assistant", "content": [use]}, user(answer)]


def ask(server, *greys, **fields):
    return Chat().send(server, user(*(chat_image(plain(grey)) for grey in greys)), **fields)


def with_settings(server, **values):
    return mock.patch.dict(vars(server.core.service.settings), values)


def jpeg_with_scans(count, side):
    """Its last scan is repeated. Each has a few bytes, and takes a pass over the whole picture."""
    data = saved(Image.new("L", (side, side)), "JPEG", progressive=True)
    scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + scan * (count - data.count(b"\xff\xda")) + data[-2:]


def in_the_past(part):
    return [user(part), ANSWER, user(text("Go on."))]


def last_request(server):
    return server.core.stub.received[-1]


def last_ids(server):
    return list(last_request(server).prompt_token_ids)


def last_prompt(server):
    return server.core.model.decode(last_ids(server))


def shades(server):
    """The grey of each image that the engine has for the last request, in the order of the prompt."""
    features = last_request(server).mm_features or ()
    return [round((each.data["pixel_values"].data[0, 0, 0, 0].item() + 1) * 127.5) for each in features]


class WebServer(ThreadingHTTPServer):
    """`pages` has, for each path, its bytes, a URL to redirect to, or a function that answers."""

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://{host}:{self.port}"
        self.pages = {}
        self.asked = []
        self.is_closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self)
        page = self.server.pages.get(self.path)
        if callable(page):
            page(self)
        elif isinstance(page, str):
            self.answer(302, location=page)
        elif page is None:
            self.answer(404)
        else:
            self.answer(200, page)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
