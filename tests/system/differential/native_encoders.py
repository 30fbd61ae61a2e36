"""Tokenizers with their own code for chats, which a made-up checkpoint holds as its remote code.

Kimi K3's and Qwen4's come only with their checkpoints. These have the same interface and the outline of the
same formats: markup is encoded with special tokens, and each text alone and without them.
"""

import json

from transformers import TokenizersBackend


class _Native(TokenizersBackend):
    def _ids(self, segments):
        """A segment in a tuple is markup."""
        ids = []
        for segment in segments:
            is_text = isinstance(segment, str)
            text = segment if is_text else segment[0]
            ids += self.encode(text, add_special_tokens=False, split_special_tokens=is_text)
        return ids

    def _content(self, content):
        parts = [{"type": "text", "text": content or ""}] if not isinstance(content, list) else content
        return [
            part["text"] if part["type"] == "text" else (self.PLACEHOLDERS[part["type"]],) for part in parts
        ]


def _open(tag):
    return [("<|open|>",), tag, ("<|sep|>",)]


def _element(tag, inside):
    return [*_open(tag), *inside, ("<|close|>",), tag.partition(" ")[0], ("<|sep|>",)]


def _message(attributes, inside):
    return [*_element(f"message {attributes}", inside), ("<|end_of_msg|>",)]


class KimiK3Tokenizer(_Native):
    PLACEHOLDERS = {"image": "<|kimi_image_placeholder|>"}  # noqa: RUF012

    def apply_chat_template(
        self, conversation, tools=None, add_generation_prompt=True, thinking=True, **more
    ):
        segments = _message('role="system" type="tool-declare"', [json.dumps(tools)]) if tools else []
        for message in conversation:
            role, inside = message["role"], self._content(message["content"])
            if role == "assistant":
                thought = _element("think", [message.get("reasoning") or ""]) if thinking else []
                inside = thought + _element("response", inside) + self._calls(message.get("tool_calls"))
            if role != "developer":
                tool = f' tool="{message["tool"]}" index="{message["index"]}"' if "tool" in message else ""
                segments += _message(f'role="{role}"{tool}', inside)
        for name in ("thinking_effort", "tool_choice", "response_format"):
            if value := more.get(name):
                if isinstance(value, dict) and "json_schema" in value:
                    value = value["json_schema"].get("schema") or value["json_schema"]["json_schema"]
                segments += _message(f'role="system" type="{name}"', [json.dumps(value, sort_keys=True)])
        if add_generation_prompt:
            segments += _open('message role="assistant"') + _open("think" if thinking else "response")
        return self._ids(segments)

    def _calls(self, calls):
        segments = []
        for index, call in enumerate(calls or (), 1):
            arguments = []
            for key, value in call["function"]["arguments"].items():
                kind, text = ("string", value) if isinstance(value, str) else ("number", json.dumps(value))
                arguments += _element(f'argument key="{key}" type="{kind}"', [text])
            segments += _element(f'call tool="{call["function"]["name"]}" index="{index}"', arguments)
        return segments and _element("tools", segments)


class Qwen4Tokenizer(_Native):
    PLACEHOLDERS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}  # noqa: RUF012

    def apply_chat_template(
        self, conversation, tools=None, add_generation_prompt=True, tokenize=False, enable_thinking=True, **_
    ):
        declared = [{"role": "system", "content": json.dumps(tools)}] if tools else []
        segments = []
        for message in declared + conversation:
            segments += [("<|im_start|>",), message["role"], "\n"]
            if message["role"] == "assistant":
                segments += [("<think>",), f"\n{message.get('reasoning') or ''}\n", ("</think>",), "\n\n"]
            segments += self._content(message["content"])
            for call in message.get("tool_calls") or ():
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                values = "".join(f"<parameter={key}>\n{arguments[key]}\n</parameter>\n" for key in arguments)
                segments += [
                    ("<tool_call>",),
                    f"\n<function={name}>\n{values}</function>\n",
                    ("</tool_call>",),
                ]
            segments += [("<|im_end|>",), "\n"]
        if add_generation_prompt:
            segments += [("<|im_start|>",), "assistant", "\n", ("<think>",)]
            segments += ["\n"] if enable_thinking else ["\n\n", ("</think>",), "\n\n"]
        return self._ids(segments)
