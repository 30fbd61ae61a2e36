"""vLLM's renderers for the models whose prompts are written by code, each as an `app.prompt.CodeRenderer`.

A renderer would fetch and decode a message's media itself, outside our limits and caches. So it gets an empty
part in place of each item, and writes the item's placeholder. `MediaProcessor.expand` fills that in later.
"""

import base64
import io
import logging
import secrets
import wave
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from PIL import Image
from vllm.renderers import BaseRenderer, ChatParams

from app.engine.model_support import RenderingCode, rendering_code
from app.json_types import JsonObject
from app.media.media_items import MODEL_MODALITIES
from parsers import Vocabulary

# Marks a place in a text, to be found again among the ids. It is random so that no client can type it, and
# all digits since tokenizers join those to nothing else.
_MARK = "".join(secrets.choice("123456789") for _ in range(24))


class VllmRenderer:
    """Turns messages into a prompt with one of vLLM's renderers. `template` is the operator's."""

    def __init__(
        self, renderer: BaseRenderer[Any], code: RenderingCode, vocabulary: Vocabulary, template: str | None
    ) -> None:
        self._renderer = renderer
        self._vocabulary = vocabulary
        self._continues = code.continues
        self._image_in_result = code.image_in_result
        self._params = ChatParams(chat_template=template if code.takes_template else None)
        self.family = code.family
        self.variables = frozenset(code.variables)
        self.request_fields = code.request_fields
        self.takes_template = code.takes_template
        self.writes_ids = code.writes_ids

    def render(self, messages: list[JsonObject], variables: JsonObject) -> tuple[str, list[int] | None]:
        messages = [self._with_stand_ins(message) for message in _copied(messages)]
        kwargs = {name: _copied(value) for name, value in variables.items() if value is not None}
        if not self.writes_ids:
            return self._prompt(messages, kwargs)["prompt"], None
        ids = self._ids(messages, kwargs)
        return self._bytes(ids).decode(errors="replace"), ids

    def _with_stand_ins(self, message: JsonObject) -> JsonObject:
        if not isinstance(parts := message.get("content"), list):
            return message
        if self._image_in_result and message["role"] == "tool":
            as_text = {"type": "text", "text": self._image_in_result}
            parts = [as_text if part.get("type") == "image" else part for part in parts]
        parts = [self._stand_in(part["type"]) if _is_media(part) else part for part in parts]
        return message | {"content": parts}

    def _stand_in(self, modality: str) -> JsonObject:
        """A part for which vLLM loads nothing: it takes the item to be in its cache, under the `uuid`."""
        return {"type": f"{modality}_url", f"{modality}_url": None, "uuid": modality}

    def _prompt(self, messages: list[Any], kwargs: JsonObject) -> Any:
        arguments = {name: value for name, value in kwargs.items() if name not in self.request_fields}
        params = replace(self._params, chat_template_kwargs=arguments | {"tokenize": self.writes_ids})
        for name in kwargs.keys() & self.request_fields:
            if name == "response_format":  # As a parameter it would have to be vLLM's own class.
                params.chat_template_kwargs[name] = kwargs[name]
            else:
                params = replace(params, **{name: kwargs[name]})
        return self._renderer.render_messages(messages, params)[1]

    def _ids(self, messages: list[JsonObject], kwargs: JsonObject) -> list[int]:
        if self._continues or not kwargs.pop("continue_final_message", False):
            return list(self._prompt(messages, kwargs)["prompt_token_ids"])
        # The renderer closes every message, so the prompt is cut where the last one's text ends.
        content = messages[-1].get("content") or ""
        if isinstance(content, str):
            messages[-1]["content"] = content + _MARK
        else:
            content[-1]["text"] += _MARK
        return self._before_mark(self._ids(messages, kwargs))

    def _before_mark(self, ids: list[int]) -> list[int]:
        text = self._bytes(ids)
        end, size = text.rindex(_MARK.encode()), len(text)
        while size > end:
            size -= len(self._vocabulary.pieces[ids.pop()])
        # The mark's first token may have begun with digits of the message.
        return ids + self._renderer.get_tokenizer().encode(text[size:end].decode(), add_special_tokens=False)

    def _bytes(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._vocabulary.pieces.__getitem__, ids))


class _MistralRenderer(VllmRenderer):
    """Mistral's library also decodes each item, and writes all of its tokens and not a placeholder.

    So it gets the smallest item that there is, and only the first of that item's tokens is kept.
    """

    def __init__(
        self, renderer: BaseRenderer[Any], code: RenderingCode, vocabulary: Vocabulary, template: str | None
    ) -> None:
        super().__init__(renderer, code, vocabulary, template)
        self._tokenizer = renderer.get_tokenizer()
        self.family = _mistral_family(self._tokenizer, vocabulary)
        if self._tokenizer.version < 15:  # Its results take only text, in which it reads no control token.
            self._image_in_result = _MARK
        # It logs a traceback, with the messages in it, for each conversation that it refuses.
        logging.getLogger("vllm.renderers.mistral").setLevel(logging.CRITICAL)

    def _stand_in(self, modality: str) -> JsonObject:
        if modality == "audio":
            return {"type": "input_audio", "input_audio": {"data": _silence(), "format": "wav"}}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_pixel()}"}}

    def _ids(self, messages: list[JsonObject], kwargs: JsonObject) -> list[int]:
        has_parts = any(isinstance(message.get("content"), list) for message in messages)
        if messages[-1]["role"] == "assistant" and not kwargs.get("continue_final_message"):
            # The library takes a final answer only as a prefill, which lacks just the end of the turn.
            kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
            ids = [*super()._ids(messages, kwargs), self._tokenizer.eos_token_id]
        else:
            ids = super()._ids(messages, kwargs)
        return self._with_placeholders(ids) if has_parts else ids

    def _with_placeholders(self, ids: list[int]) -> list[int]:
        image, image_end, audio = map(self._vocabulary.added.get, ("[IMG]", "[IMG_END]", "[AUDIO]"))
        # Each digit is a token. SentencePiece puts a space before them.
        mark = self._tokenizer.encode(_MARK, add_special_tokens=False)[-len(_MARK) :]
        kept: list[int] = []
        for token in ids:
            if token == image_end or (token == audio and kept[-1] == audio):
                continue
            kept.append(token)
            if image is not None and token == mark[-1] and kept[-len(mark) :] == mark:
                kept[-len(mark) :] = [image]
        return kept


def code_renderer(
    renderer: BaseRenderer[Any], vocabulary: Vocabulary, template: str | None = None
) -> VllmRenderer | None:
    """Wrap what `renderer_from_config` gave. None when the model is rendered by a chat template."""
    code = rendering_code(type(renderer))
    if code is None:
        return None
    wrapper = _MistralRenderer if renderer.is_mistral_tokenizer else VllmRenderer
    return wrapper(renderer, code, vocabulary, template)


def _mistral_family(tokenizer: Any, vocabulary: Vocabulary) -> str | None:
    """The family of a model in Mistral's format. vLLM gives nearly all of them the same two architectures."""
    if "[TOOL_CALLS]" not in vocabulary.added:
        return None
    if tokenizer.version < 11:
        return "mistral_array"
    if "[THINK]" not in vocabulary.added:
        return "magistral"
    settings = tokenizer.tokenizer.model_settings_builder
    efforts = settings.reasoning_effort.values if settings and settings.reasoning_effort else ()
    return "mistral_large_4" if efforts and "none" not in efforts else "mistral"


def _is_media(part: JsonObject) -> bool:
    return part.get("type") in MODEL_MODALITIES


def _copied(value: Any) -> Any:
    """A copy of JSON data, since vLLM edits calls and tools in place."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value


@cache
def _pixel() -> str:
    """A PNG of one pixel, in base64."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@cache
def _silence() -> str:
    """A WAV of a tenth of a second, in base64."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))
    return base64.b64encode(file.getvalue()).decode()
