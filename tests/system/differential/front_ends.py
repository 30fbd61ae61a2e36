"""Our front-end and that of `vllm serve`, on one checkpoint. Each says what it sends its engine.

vLLM's is its own `AsyncLLM` and chat handler, set up by its own start-up code from its own flags. Only the
connection to the engine's process is replaced. Ours is a `LocalServer`, asked over HTTP.
"""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import msgspec
import numpy as np
import torch
from starlette.datastructures import State
from vllm.config import DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.cache import engine_receiver_cache_from_config
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from tests.cli.vllm_parser import parsers
from tests.support import local_server
from tests.support.local_server import MAX_NUM_SEQS, LocalServer, on_loop

MAX_MODEL_LEN = 8192
# Without a parser `vllm serve` refuses tools. This one changes nothing that the engine reads.
ANY_TOOL_PARSER = ("--enable-auto-tool-choice", "--tool-call-parser", "pythonic")
# Every other field of `SamplingParams` is compared, so a new one is too.
_NOT_COMPARED = {
    # Only vLLM's front-end reads these, to make text of the output.
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "output_kind", "skip_clone"),
    # It holds our thinking limit, for our own plug-in.
    "extra_args",
}


@dataclass(frozen=True)
class Media:
    modality: str
    offset: int
    length: int
    is_embed: list | None
    # Each field's type, shape and a digest of its values.
    tensors: dict


@dataclass(frozen=True)
class Sent:
    """What an engine is sent for a request."""

    ids: list[int]
    media: list[Media]
    # With the stop tokens.
    sampling: dict


@dataclass(frozen=True)
class Refusal:
    message: str


class FrontEnds:
    """A context manager. `flags` go to both, and `model_options` to the `ModelConfig` of both."""

    def __init__(self, folder, *flags, vllm_flags=ANY_TOOL_PARSER, **model_options):
        folder, flags = str(folder), list(map(str, flags))
        with ExitStack() as stack, _importing_models_here():
            self._vllm = _VllmFrontEnd(folder, [*flags, *vllm_flags], model_options)
            stack.callback(self._vllm.close)
            self.server = stack.enter_context(_unshared_server(folder, flags, model_options))
            self._stack = stack.pop_all()
        self.model = self.server.core.model
        self.tokenizer = self._vllm.tokenizer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def ours(self, body):
        response = self.server.http.post("/v1/chat/completions", json=body)
        if response.status_code == 400:
            return Refusal(response.json()["error"]["message"])
        assert response.status_code == 200, response.text
        return _summary(self.server.core.stub.received[-1])

    def vllms(self, body):
        return on_loop(self._vllm.send(body))


def _importing_models_here():
    """vLLM would start a process to look at a model's class, which takes ten seconds for each new one."""
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda look: look())


def _unshared_server(folder, flags, model_options):
    """A server whose checkpoint goes with it. `LocalServer` would keep that for later tests."""
    uncached = {name: getattr(local_server, name).__wrapped__ for name in ("_checkpoint", "_vocabulary")}
    with mock.patch.multiple(local_server, **uncached):
        return LocalServer(*flags, model=folder, max_model_len=MAX_MODEL_LEN, **model_options)


class _ReachedEngine(Exception):
    """Ends a request once the engine has it."""


class _VllmFrontEnd:
    def __init__(self, folder, flags, model_options):
        arguments = parsers()[0].parse_args(["--model", folder, *flags])
        # `vllm serve` copies this flag while it makes the engine's configuration.
        arguments.structured_outputs_config.reasoning_parser = arguments.reasoning_parser
        model = ModelConfig(folder, **model_options)
        model.max_model_len = min(model.max_model_len, MAX_MODEL_LEN)
        scheduler = SchedulerConfig.default_factory(max_num_seqs=MAX_NUM_SEQS)
        config = VllmConfig(model_config=model, device_config=DeviceConfig("cpu"), scheduler_config=scheduler)
        self._tensor_cache = engine_receiver_cache_from_config(config)
        self._core = mock.AsyncMock(resources=mock.Mock(engine_dead=False), shutdown=mock.Mock())
        self._core.get_supported_tasks_async.return_value = ("generate",)
        self._core.add_request_async.side_effect = _ReachedEngine
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=self._core):
            self._llm = AsyncLLM(config, executor_class=None, log_stats=False)
        self._llm._run_output_handler = lambda: None  # There will be no output.
        self._llm.renderer.warmup = lambda: None  # It would process the largest media, and drop the result.
        self.tokenizer = self._llm.renderer.get_tokenizer()
        self._state = State()
        on_loop(init_app_state(self._llm, self._state, arguments, ("generate",)))

    async def send(self, body):
        self._core.add_request_async.reset_mock()
        try:
            # As over HTTP, vLLM gets a copy, which it edits.
            request = ChatCompletionRequest(**msgspec.json.decode(msgspec.json.encode(body)))
            reply = await self._state.openai_serving_chat.create_chat_completion(request)
        except (VLLMValidationError, ValueError) as error:
            return Refusal(str(error))
        except Exception:
            if not self._core.add_request_async.called:
                raise
        else:
            assert not self._core.add_request_async.called
            return Refusal(reply.error.message)
        (sent,) = self._core.add_request_async.call_args.args
        sent.prompt_token_ids = np.array(sent.prompt_token_ids, np.int32)  # As vLLM's client sends them.
        frames = list(map(bytearray, MsgpackEncoder().encode(sent)))
        received = MsgpackDecoder(EngineCoreRequest).decode(frames)
        if received.mm_features and self._tensor_cache:
            self._tensor_cache.get_and_update_features(received.mm_features)
        return _summary(received)

    def close(self):
        self._llm.renderer.shutdown()


def _summary(request):
    sampling = msgspec.structs.asdict(request.sampling_params)
    compared = {name: value for name, value in sampling.items() if name not in _NOT_COMPARED}
    compared["stop_token_ids"] = sorted(compared["stop_token_ids"])
    media = list(map(_media, request.mm_features or ()))
    return Sent(list(map(int, request.prompt_token_ids)), media, compared)


def _media(feature):
    position = feature.mm_position
    is_embed = None if position.is_embed is None else position.is_embed.tolist()
    tensors = {name: _digest(field.data) for name, field in feature.data.items()}
    return Media(feature.modality, position.offset, position.length, is_embed, tensors)


def _digest(data):
    if isinstance(data, list | tuple):
        return list(map(_digest, data))
    if not isinstance(data, torch.Tensor):
        return data
    values = data.flatten().contiguous().view(torch.uint8).numpy()
    return str(data.dtype), tuple(data.shape), hashlib.sha256(values).hexdigest()[:16]
