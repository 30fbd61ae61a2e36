"""A small server on loopback, with a toy model. It is correct but for the quirks that a test chooses."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.check.toy_model import ToyModel
from tests.check.toy_pooling import pool

CHAT = "/v1/chat/completions"


class ToyServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, *quirks, key=None, root="", tls=None, **card):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.model = ToyModel(quirks)
        self.key, self.root = key, root
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}{root}"
        base = {"id": "toy", "max_model_len": 4096, "family": "think", "input_modalities": ["text", "image"]}
        self.cards = [base | card]
        # The path and body of each request.
        self.received = []
        # For a path: the status, headers and body with which to answer its next requests.
        self.canned = {}
        self.open_sequences = self.aborts = self.restarts = self.scrapes = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def refuse(self, path, status, times=1, retry_after=None, **error):
        headers = {} if retry_after is None else {"retry-after": str(retry_after)}
        body = {"error": {"message": "No.", "param": None, "code": None} | error}
        self.canned.setdefault(path, []).extend([(status, headers, body)] * times)

    def sent_to(self, path):
        return [body for own, body in self.received if own == path]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self._serve(None)

    def do_POST(self):
        self._serve(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def _serve(self, body):
        server = self.server
        self.model, self.has = server.model, server.model.has
        path = self.path.removeprefix(server.root)
        server.received.append((path, body))
        given = self.headers["authorization"]
        if not self.path.startswith(server.root):
            self._send(404, {}, "<h1>Not Found</h1>")
        elif server.key and given != f"Bearer {server.key}":
            self._send(401, {}, {"error": {"message": f"{given} is wrong.", "code": "invalid_api_key"}})
        elif server.canned.get(path):
            self._send(*server.canned[path].pop(0))
        elif path == CHAT:
            with suppress(ConnectionError):
                self._chat(body)
        else:
            self._send(200, {}, self._other_route(path, body))

    def _send(self, status, headers, content):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def _other_route(self, path, body):
        if path == "/v1/models":
            return {"data": self.server.cards}
        if path == "/metrics":
            return self._metrics()
        if path == "/v1/completions":
            scores = {"tokens": [" four"], "token_logprobs": [-9999.0 if self.has("nan logits") else -0.1]}
            return {"choices": [{"text": " four", "logprobs": scores}]}
        if path in ("/v1/responses", "/v1/messages"):
            messages = body.get("messages") or [{"role": "user", "content": body["input"]}]
            size = self.model.prompt_tokens({"messages": messages, "thinking": {"type": "disabled"}})
            return {"usage": {"input_tokens": size + self.has("other prompts"), "output_tokens": 4}}
        quirks = self.model.quirks
        if self.has("mixes requests") and len(self.server.sent_to(path)) > 4:
            quirks = ["one vector for all"]
        return pool(path, body, quirks)

    def _metrics(self):
        server = self.server
        server.scrapes += 1
        open_sequences, aborts, restarts = server.open_sequences, server.aborts, server.restarts
        if self.has("two replicas") and server.scrapes % 2:
            open_sequences, aborts, restarts = 0, 40, 3
        if self.has("other traffic"):
            open_sequences += 5
        return (
            f"prefrontal_open_sequences {open_sequences}\nprefrontal_engine_restarts_total {restarts}\n"
            f'vllm:request_success_total{{finished_reason="abort"}} {aborts}\n'
            f'vllm:request_success_total{{finished_reason="stop"}} {len(server.received)}\n'
        )

    def _chat(self, body):
        self.server.restarts += self.has("engine dies")
        if self.has("hangs"):
            self.server.closing.wait()
        elif self.has("one alternative") and body.get("top_logprobs", 0) > 1:
            self._send(400, {}, {"error": {"message": "Too many.", "param": "logprobs"}})
        elif body.get("ignore_eos"):
            self._run_until_left()
        else:
            self._reply(body)

    def _run_until_left(self):
        self.server.open_sequences += 1
        self._send(200, {}, 'data: {"choices": []}\n\n')
        self.rfile.read()
        if not self.has("ignores disconnects"):
            self.server.aborts += 1
            self.server.open_sequences -= 1

    def _reply(self, body):
        count, headers = body.get("n", 1), {}
        if count > 1 and (self.has("two sequences") or self.has("one sequence")):
            count = 1 + self.has("two sequences")
            headers["x-request-adjusted"] = f"max_tokens=16, n={count}"
        if self.has("ignores n"):
            count = 1
        if body.get("tools") and self.has("reports unparsed"):
            headers["x-request-adjusted"] = "tools=unparsed"
        written = [self.model.write(body, index) for index in range(count)]
        usage = {
            "prompt_tokens": self.model.prompt_tokens(body),
            "completion_tokens": sum(len(each.tokens) for each in written),
            "completion_tokens_details": {"reasoning_tokens": written[0].count("reasoning_content")},
        }
        choices = [self._choice(body, index, each) for index, each in enumerate(written)]
        if not body.get("stream"):
            self._send(200, headers, {"choices": choices, "usage": usage})
            return
        chunks = [{"choices": [part]} for choice in choices for part in self._parts(choice)]
        frames = [*map(json.dumps, chunks), json.dumps({"choices": [], "usage": usage}), "[DONE]"]
        if self.has("streams break off"):
            frames = frames[:1]
        if self.has("streams end in errors"):
            frames[1:] = [json.dumps({"error": {"message": "[red]Bad\x1b[2J\nluck"}}), "[DONE]"]
        self._send(200, headers, ": keep-alive\n\n" + "".join(f"data: {frame}\n\n" for frame in frames))

    def _choice(self, body, index, written):
        message = {"content": written.content}
        channels = ["content"]
        if body.get("include_reasoning", True) or self.has("shows hidden text"):
            message["reasoning" if self.has("names it reasoning") else "reasoning_content"] = written.text(
                "reasoning_content"
            )
        if body.get("include_reasoning", True) or self.has("shows hidden logprobs"):
            channels.append("reasoning_content")
        if arguments := written.text("tool_calls"):
            message["tool_calls"] = [
                {"id": "call_7", "function": {"name": "get_weather", "arguments": arguments}}
            ]
        listed = {name: [text for own, text in written.tokens if own == name] for name in channels}
        if body.get("logprobs_scope") == "all":
            listed = {"content": [text for _, text in written.tokens]}
        if self.has("loses an entry"):
            listed["content"] = listed["content"][:-1]
        logprobs = {name: [self.model.entry(body, text) for text in texts] for name, texts in listed.items()}
        choice = {"index": index, "message": message, "finish_reason": written.finish_reason}
        return choice | {"logprobs": logprobs if body.get("logprobs") else None}

    def _parts(self, choice):
        """A choice as the members of its chunks."""
        message, head = choice["message"], {"index": choice["index"]}
        content = message.pop("content")
        if self.has("streams lose text"):
            content = content[:-1]
        calls = message.pop("tool_calls", [])
        deltas = [message, {"content": content[:3]}, {"content": content[3:]}]
        for call in calls:
            name, arguments = call["function"].values()
            deltas.append({"tool_calls": [{"index": 0, "id": call["id"], "function": {"name": name}}]})
            for piece in (arguments[:4], arguments[4:]):
                deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
        last = head | {"delta": {}, "logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]}
        return [*(head | {"delta": delta} for delta in deltas), last]
