"""A made-up model behind the chat API. It keeps every promise, except as its `quirks` say."""

import json
import re
import zlib
from base64 import b64decode
from dataclasses import dataclass, field
from io import BytesIO

from PIL import Image

EOS = "<eos>"
THOUGHT = [" hmm"] * 100
COUNT = "one two three four five six seven eight nine ten"
RAW_CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Bergen"}}</tool_call>'


@dataclass
class Written:
    """One choice. Each token has a channel: reasoning_content, content, tool_calls, or None for a marker."""

    tokens: list[tuple[str | None, str]] = field(default_factory=list)
    finish_reason: str = "stop"
    content: str = ""

    def text(self, channel):
        return "".join(text for own, text in self.tokens if own == channel)

    def count(self, channel):
        return sum(own == channel for own, _ in self.tokens)


def words(text):
    return re.findall(r" ?[^ ]+", text)


class ToyModel:
    def __init__(self, quirks):
        self.quirks = quirks
        self._numbers = []

    def has(self, quirk):
        return quirk in self.quirks

    def prompt_tokens(self, body):
        size = 10 + 3 * self._asks_to_think(body)
        for message in body["messages"]:
            content = message.get("content") or ""
            if isinstance(content, list):
                size += len(words(content[-1]["text"])) + 64 * (not self.has("drops images"))
            elif message["role"] != "tool" or not self.has("drops results"):
                size += len(words(content))
        return size

    def write(self, body, index=0):
        tokens = self._reasoning(body)
        if call := self._call(body):
            tokens += [("tool_calls", word) for word in words(call)]
        else:
            tokens += [("content", word) for word in words(self._answer(body, index))]
        written = Written([*tokens, (None, EOS)][: body["max_tokens"]])
        if written.tokens[-1][1] != EOS:
            written.finish_reason = "length"
        elif call and not self.has("calls finish with stop"):
            written.finish_reason = "tool_calls"
        written.content = written.text("content")
        self._stop(body, written)
        return written

    def entry(self, body, text):
        """The alternatives to a token are its own capitals and small letters, so a run can take the rival."""
        logprob = -9999.0 if self.has("nan logits") else -0.1
        if body.get("temperature"):
            logprob = -5.0
        gap = 0.2 if self.has("near ties") else 6
        if self.has("not greedy"):
            gap = -0.05
        rivals = [(text, logprob), (text.swapcase(), logprob - gap), *((str(n), -20.0) for n in range(9))]
        top = rivals[: body.get("top_logprobs", 0) - self.has("few alternatives")]
        return _rated(text, logprob) | {"top_logprobs": [_rated(*each) for each in top]}

    def _asks_to_think(self, body):
        if self.has("never reasons") or self.has("always reasons"):
            return False  # The template has no switch.
        if body.get("reasoning_effort") == "none" and not self.has("ignores a spelling"):
            return False
        is_off = body.get("chat_template_kwargs") or body.get("thinking") == {"type": "disabled"}
        return not is_off

    def _reasoning(self, body):
        if not (self._asks_to_think(body) or self.has("always reasons")):
            return []
        if self.has("no reasoning parser"):
            return [("content", "<think>"), *(("content", word) for word in THOUGHT)]
        length = body["thinking_budget"]
        if self.has("ignores budgets"):
            length = len(THOUGHT)
        elif self.has("closes late") or (self.has("closes late once") and "prime" in str(body)):
            length += 30
        elif self.has("thinks little"):
            length = 5
        return [
            (None, "<think>"),
            *(("reasoning_content", word) for word in THOUGHT[:length]),
            (None, "</think>"),
        ]

    def _call(self, body):
        if not body.get("tools") or body["messages"][-1]["role"] == "tool":
            return None
        if "tool_choice" in body and not self.has("ignores grammars"):
            return '{"city": "Oslo"}' if self.has("loose grammars") else '{"city": "Brest"}'
        if "weather" not in body["messages"][0]["content"] or self.has("dull") or self.has("no call parser"):
            return None
        return '{"city": "Bergen"' if self.has("broken arguments") else '{"city": "Bergen"}'

    def _answer(self, body, index):
        last = body["messages"][-1]
        if body.get("response_format") and not self.has("ignores grammars"):
            hour = 99 if self.has("loose grammars") else 17
            return json.dumps(
                {"port": "Brest" if self.has("dull") else "Bergen", "hour": hour, "berth": "A1"}
            )
        if isinstance(last["content"], list):
            return self._colour(last["content"][0]["image_url"]["url"])
        if body.get("temperature"):
            return f"Story {0 if self.has('one seed') else index} begins here"
        answer = self._plain_answer(body, last)
        if body.get("stream") and (self.has("near ties") or self.has("streams part")):
            return answer[:4] + answer[4:].swapcase()
        return answer

    def _plain_answer(self, body, last):
        if self.has("dull"):
            return "I really could not say"
        if last["role"] == "tool":
            return "It is 17 degrees"
        if body.get("tools") and self.has("no call parser"):
            return RAW_CALL
        if number := re.search(r"ship has (\d+)", last["content"]):
            self._numbers.append(number[1])
            return f"It is {self._numbers[0] if self.has('mixes requests') else number[1]}"
        return last["content"].partition("exactly: ")[2] or COUNT

    def _colour(self, url):
        if self.has("dull"):
            return f"Picture {zlib.crc32(url.encode())}"
        red, _, blue = Image.open(BytesIO(b64decode(url.partition(",")[2]))).getpixel((0, 0))
        return "Red" if red > blue or self.has("one image for all") else "Blue"

    def _stop(self, body, written):
        for string in body.get("stop", ()) if not self.has("ignores stops") else ():
            if string in written.content:
                while string in Written(written.tokens[:-1]).text("content"):
                    written.tokens.pop()
                end = written.content.index(string) - self.has("stops early")
                written.content, written.finish_reason = written.content[:end], "stop"


def _rated(text, logprob):
    return {"token": text, "bytes": list(text.encode()), "logprob": logprob}
