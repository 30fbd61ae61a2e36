"""Every field that the SDKs or vLLM define is honoured, refused or reported."""

import ast
import typing
from importlib.util import find_spec
from pathlib import Path

import pytest
from anthropic.types import beta
from anthropic.types.beta import message_count_tokens_params, message_create_params
from openai.types import chat, completion_create_params, decision_create_params, responses, shared_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import namespace_tool_param, response_create_params
from pydantic import BaseModel

from app.api.chat.request import ChatRequest
from app.api.completions.request import CompletionRequest
from app.api.decisions.request import DecisionRequest
from app.api.generate.request import SamplingParams, TokensRequest
from app.api.messages.request import CountTokensRequest, MessagesRequest
from app.api.ops.token_routes import DetokenizeRequest, TokenizeRequest
from app.api.responses.request import ResponsesRequest
from app.errors import ApiError

VLLM = Path(find_spec("vllm").origin).parent / "entrypoints"
TOKENS_PROTOCOL = "scale_out/token_in_token_out/protocol.py"
# These ask nothing of the reply.
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "session_id"}
# The SDK sends these as headers.
HEADERS = {"betas", "user_profile_id", "workspace_id"}
# What these ask for always holds.
GRANTED = {
    "cache_control",
    "tools.cache_control",
    "tools.eager_input_streaming",
    "spaces_between_special_tokens",
}
# The prompt says what the first does. The others change only how vLLM holds a reply, or serve `derender`.
NOT_NEEDED = {
    TokensRequest: {"reasoning_parser_kwargs", "parse_context", "token_offsets"},
    SamplingParams: {"output_kind", "flat_logprobs", "skip_clone", "output_text_buffer_length"},
}
# These shape the output or media, so they don't change a prompt of text.
NOT_IN_THE_PROMPT = {
    CountTokensRequest: {"tool_choice", "compaction"},
    TokenizeRequest: {"response_format", "media_io_kwargs", "mm_processor_kwargs"},
}


def sdk(*types, under=""):
    return {under + name for each in types for name in each.__annotations__}


def vllm(path, *classes):
    """Read from the source, since importing these models takes half a minute."""
    nodes = [
        node for node in ast.parse((VLLM / path).read_text()).body if getattr(node, "name", "") in classes
    ]
    assert len(nodes) == len(classes)
    names = {field.target.id for node in nodes for field in node.body if isinstance(field, ast.AnnAssign)}
    return {name for name in names if not name.startswith("_")}


KNOWN = {
    ChatRequest: [
        sdk(chat_params.CompletionCreateParamsStreaming),
        sdk(chat.ChatCompletionStreamOptionsParam, under="stream_options."),
        sdk(chat.ChatCompletionFunctionToolParam, chat.ChatCompletionCustomToolParam, under="tools."),
        sdk(shared_params.FunctionDefinition, under="tools.function."),
        sdk(chat.chat_completion_custom_tool_param.Custom, under="tools.custom."),
        sdk(
            chat.ChatCompletionNamedToolChoiceCustomParam,
            chat.ChatCompletionAllowedToolChoiceParam,
            under="tool_choice.",
        ),
        sdk(chat.ChatCompletionAssistantMessageParam, chat.ChatCompletionToolMessageParam, under="messages."),
        vllm("openai/chat_completion/protocol.py", "ChatCompletionRequest"),
    ],
    CompletionRequest: [
        sdk(completion_create_params.CompletionCreateParamsStreaming),
        vllm("openai/completion/protocol.py", "CompletionRequest"),
    ],
    ResponsesRequest: [
        sdk(response_create_params.ResponseCreateParamsStreaming) - {"stream_options"},
        sdk(response_create_params.StreamOptions, under="stream_options."),
        sdk(shared_params.Reasoning, under="reasoning."),
        sdk(responses.ResponseTextConfigParam, under="text."),
        sdk(responses.ResponseFormatTextJSONSchemaConfigParam, under="text.format."),
        sdk(
            responses.FunctionToolParam,
            responses.CustomToolParam,
            responses.NamespaceToolParam,
            under="tools.",
        ),
        sdk(namespace_tool_param.ToolFunction, under="tools.tools."),
        sdk(responses.ToolChoiceAllowedParam, responses.ToolChoiceFunctionParam, under="tool_choice."),
        vllm("openai/responses/protocol.py", "ResponsesRequest"),
    ],
    MessagesRequest: [
        sdk(message_create_params.MessageCreateParamsStreaming),
        sdk(beta.BetaSystemMessageParam, under="messages."),
        sdk(beta.BetaToolParam, under="tools."),
        sdk(beta.BetaToolChoiceToolParam, under="tool_choice."),
        sdk(beta.BetaOutputConfigParam, under="output_config."),
        sdk(beta.BetaThinkingConfigEnabledParam, beta.BetaThinkingConfigAdaptiveParam, under="thinking."),
        vllm("anthropic/protocol.py", "AnthropicMessagesRequest"),
    ],
    CountTokensRequest: [
        sdk(message_count_tokens_params.MessageCountTokensParams),
        vllm("anthropic/protocol.py", "AnthropicCountTokensRequest"),
    ],
    DecisionRequest: [
        sdk(decision_create_params.DecisionCreateParams),
        sdk(decision_create_params.QuestionQuestionParamChoice, under="questions."),
        sdk(decision_create_params.QuestionQuestionParamChoiceChoice, under="questions.choices."),
        sdk(decision_create_params.QuestionQuestionParamScoreLevel, under="questions.levels."),
        vllm("openai/decisions/protocol.py", "DecisionRequest"),
    ],
    TokensRequest: [
        vllm(TOKENS_PROTOCOL, "GenerateRequest"),
        {f"features.{name}" for name in vllm(TOKENS_PROTOCOL, "MultiModalFeatures")},
    ],
    SamplingParams: [vllm("../sampling_params.py", "SamplingParams")],
    TokenizeRequest: [vllm("serve/tokenize/protocol.py", "TokenizeChatRequest", "TokenizeCompletionRequest")],
    DetokenizeRequest: [vllm("serve/tokenize/protocol.py", "DetokenizeRequest")],
}
HELLO = [{"role": "user", "content": "Hi."}]
SMALLEST = {
    ChatRequest: {"messages": HELLO},
    CompletionRequest: {"prompt": "Hi."},
    ResponsesRequest: {"input": "Hi."},
    MessagesRequest: {"messages": HELLO, "max_tokens": 9},
    CountTokensRequest: {"messages": HELLO},
}


def declared(annotation, under=""):
    """The paths of all the fields in a type."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    elif hasattr(annotation, "__required_keys__"):
        fields = annotation.__annotations__
    else:
        return {path for member in typing.get_args(annotation) for path in declared(member, under)}
    paths = {under + name for name in fields}
    return paths.union(*(declared(member, f"{under}{name}.") for name, member in fields.items()))


@pytest.mark.parametrize("model", KNOWN)
def test_every_known_field_has_a_place(model):
    placed = declared(model) | model.unsupported.keys() | model.reported.keys()
    accepted = LABELS | HEADERS | GRANTED | NOT_IN_THE_PROMPT.get(model, set())
    accepted |= NOT_NEEDED.get(model, set())
    assert set().union(*KNOWN[model]) - placed - accepted == set()


@pytest.mark.parametrize("model", SMALLEST)
def test_an_unsupported_field_is_refused_by_name(model):
    for name, field in model.unsupported.items():
        with pytest.raises(ApiError) as caught:
            model.model_validate(SMALLEST[model] | {name: "something"})
        assert caught.value.param == name
        for value in field.harmless:
            assert model.model_validate(SMALLEST[model] | {name: value}).task().adjusted == {}


@pytest.mark.parametrize("model", [ResponsesRequest, MessagesRequest])
def test_what_chat_refuses_of_vllm_is_refused_everywhere(model):
    of_vllm = KNOWN[ChatRequest][-1] & ChatRequest.unsupported.keys()
    assert of_vllm | {"guided_json"} <= model.unsupported.keys()


DEFERRED = {"name": "dim", "defer_loading": True, "allowed_callers": ["programmatic"]}
FUNCTION = {"type": "function", **DEFERRED}
TOOL_REPORT = {"tools.allowed_callers": "direct", "tools.defer_loading": "false"}


@pytest.mark.parametrize(
    ("model", "fields", "adjusted"),
    [
        (ChatRequest, {"store": True, "service_tier": "flex"}, {"store": "false", "service_tier": "default"}),
        (ChatRequest, {"store": False, "service_tier": "auto", "verbosity": None}, {}),
        (CompletionRequest, {"request_id": "mine"}, {"request_id": "null"}),
        (ResponsesRequest, {"reasoning": {"context": "all_turns"}}, {"reasoning.context": "auto"}),
        (ResponsesRequest, {"reasoning": {"generate_summary": "concise"}}, {"reasoning.summary": "detailed"}),
        (ResponsesRequest, {"reasoning": True, "tools": [FUNCTION]}, TOOL_REPORT),
        (
            ResponsesRequest,
            {"tools": [{"type": "namespace", "name": "lamps", "tools": [FUNCTION]}]},
            {f"tools.{path}": value for path, value in TOOL_REPORT.items()},
        ),
        (MessagesRequest, {"tools": [{"name": "shut"}, DEFERRED]}, TOOL_REPORT),
        (
            MessagesRequest,
            {"output_config": {"task_budget": {"total": 9}}},
            {"output_config.task_budget": "null"},
        ),
        (ResponsesRequest, {"context_management": [{"type": "fold"}]}, {"context_management": "omitted"}),
    ],
)
def test_a_field_without_effect_is_reported(model, fields, adjusted):
    assert model.model_validate(SMALLEST[model] | fields).task().adjusted == adjusted


@pytest.mark.parametrize("model", [ChatRequest, CompletionRequest, ResponsesRequest, MessagesRequest])
def test_vllms_options_for_the_text_are_honoured(model):
    fields = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    task = model.model_validate(SMALLEST[model] | fields).task()
    assert task.include_stop and not task.skip_special_tokens
