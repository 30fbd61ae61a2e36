"""The flags of `vllm serve` that change prompts and replies."""

import pytest

from app.cli.flags import parse_serve_flags
from app.generation.served_model import ineffective_flags
from app.prompt import Conversation, Message, PromptBuilder
from app.prompt.chat_messages import TextPart
from app.settings import Settings
from parsers import get_family
from tests.support.chat import CHAT, COMPLETIONS, PUT, spelled, streamed, whole
from tests.support.loaded import load
from tests.support.replay import say, saying
from tests.support.templates import SMOLLM2

TURNS = "{%% for m in messages %%}<{{ m.role }}>%s{%% endfor %%}"
TAKES_BOTH = TURNS % (
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}"
)
TAKES_TEXT = TURNS % "{{ m.content + '' }}"


@pytest.fixture
def set_flags(hermes, monkeypatch):
    """These flags are read for each request, so the shared server can take them for one test."""

    def set_flags(*flags):
        monkeypatch.setattr(hermes.core.service, "settings", parse_serve_flags(["m", *flags])[0])

    return set_flags


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, {"messages": saying("a b c")}), (COMPLETIONS, {"prompt": say("a b c")})]
)
def test_usage_and_the_fingerprint_are_in_every_chunk(hermes, set_flags, path, body):
    assert not any(chunk.keys() & {"usage", "system_fingerprint"} for chunk in hermes.events(path, **body))
    assert not hermes.post(path, **body).keys() & {"service_tier", "system_fingerprint"}
    set_flags("--enable-force-include-usage", "--fingerprint-value", "fleet-7")
    chunks = hermes.events(path, **body, stream_options={"include_usage": False})
    assert all(chunk["usage"]["prompt_tokens"] for chunk in chunks)
    reply = hermes.post(path, **body)
    assert chunks[-1]["choices"] == []
    assert chunks[-1]["usage"]["completion_tokens"] == reply["usage"]["completion_tokens"]
    assert {each["system_fingerprint"] for each in [reply, *chunks]} == {"fleet-7"}


def test_the_role(hermes, set_flags):
    set_flags("--response-role", "pilot")
    assert hermes.chat(saying("a"))["choices"][0]["message"]["role"] == "pilot"
    assert hermes.events(CHAT, messages=saying("a"))[0]["choices"][0]["delta"]["role"] == "pilot"


def test_logprobs_name_tokens_by_id_and_keep_their_bytes(hermes, set_flags):
    set_flags("--return-tokens-as-token-ids")
    fields = {"logprobs": True, "top_logprobs": 2, "logprobs_scope": "all", "return_token_ids": True}
    reply = streamed(hermes, saying("a b c 🦜"), **fields)
    assert reply == whole(hermes, saying("a b c 🦜"), **fields)
    entries = reply["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in reply["token_ids"]]
    assert all(top["token"].startswith("token_id:") for entry in entries for top in entry["top_logprobs"])
    assert spelled(entries) == "a b c 🦜<|im_end|>"


def test_a_request_overrides_how_tokens_are_named(hermes, set_flags):
    def first_token(as_ids):
        reply = hermes.post(COMPLETIONS, prompt=say("a"), logprobs=0, return_tokens_as_token_ids=as_ids)
        logprobs = reply["choices"][0]["logprobs"]
        assert list(logprobs["top_logprobs"][0]) == logprobs["tokens"][:1]
        return logprobs["tokens"][0]

    (token,) = hermes.post("/tokenize", prompt="a")["tokens"]
    assert (first_token(None), first_token(True)) == ("a", f"token_id:{token}")
    set_flags("--return-tokens-as-token-ids")
    assert (first_token(None), first_token(False)) == (f"token_id:{token}", "a")


def test_tools_that_cant_be_called_leave_the_prompt(hermes, set_flags):
    def prompt(**fields):
        return hermes.chat(saying("a"), return_token_ids=True, **fields)["prompt_token_ids"]

    with_tools = prompt(tools=[PUT], tool_choice="none")
    set_flags("--exclude-tools-when-tool-choice-none")
    assert prompt(tools=[PUT], tool_choice="none") == prompt() != with_tools
    assert prompt(tools=[PUT]) == with_tools


def builder(template, form):
    tokenizer, vocabulary = load(SMOLLM2)
    return PromptBuilder(tokenizer, vocabulary, get_family("plain"), template=template, content_format=form)


@pytest.mark.parametrize(
    ("template", "form", "text"),
    [
        (TAKES_BOTH, "auto", "<system>(a)<user>(b)(c)"),
        (TAKES_BOTH, "string", "<system>a<user>b\nc"),
        (TAKES_BOTH, "openai", "<system>(a)<user>(b)(c)"),
        (TAKES_TEXT, "openai", "<system>a<user>b\nc"),
    ],
)
def test_the_content_format(template, form, text):
    prompts = builder(template, form)
    messages = [Message("system", "a"), Message("user", [TextPart("b"), TextPart("c")])]
    assert prompts.build(Conversation(messages)).text == text
    warnings = ineffective_flags(Settings(chat_template_content_format=form), prompts)
    assert len(warnings) == (template == TAKES_TEXT)
