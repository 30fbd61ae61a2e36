"""What a test can ask of any server, whether it runs in this process or in its own."""

import json
import socket
import ssl
import time

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

KEYS = {"ada": "sk-ada-5b1f0c", "capped": "sk-capped-77e2", "unnamed": "sk-flag-90aa"}


def trusting(*authorities):
    """A client's TLS context that accepts these trustme authorities."""
    context = ssl.create_default_context()
    for authority in authorities:
        authority.configure_trust(context)
    return context


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(0.05)
    return result


class Client:
    def __init__(self, url, key=None, verify=True):
        self.url = url
        self.port = int(self.url.rpartition(":")[2])
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=300, trust_env=False, verify=verify
        )
        options = {"api_key": key or "none", "max_retries": 0, "timeout": 900}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def is_ready(self):
        return self.http.get("/ready").status_code == 200

    def chat(self, messages, **fields):
        return self.post("/v1/chat/completions", messages=messages, **fields)

    def post(self, path, **body):
        """The JSON of a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The data of each event of a stream, without the closing [DONE]."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def open_stream(self, path="/v1/chat/completions", key=None, receive_buffer=None, **body):
        """A raw socket on which a request has been sent and nothing read."""
        payload = json.dumps({"stream": True} | body).encode()
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        authorization = f"Bearer {key}" if key else self.http.headers.get("authorization", "none")
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: {authorization}\r\n"
        connection.sendall(f"{head}content-length: {len(payload)}\r\n\r\n".encode() + payload)
        return connection

    def is_idle(self):
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "prefrontal_open_sequences")
        return not any(map(self.metric, gauges))
