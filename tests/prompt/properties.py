"""What must hold for every template. Each check returns its faults."""

import json
from contextlib import suppress
from itertools import pairwise, starmap

from tests.prompt.generators import WORD, Generator
from tests.prompt.samples import TIDE, call, chat, say


def lost_texts(builder, rng):
    """Every text of a history and its tools is in the prompt, and results are in the order of their calls."""
    generator = Generator(rng)
    messages = generator.history()
    tools = [generator.tool() for _ in range(rng.randint(0, 2))]
    sent = json.dumps([messages, tools])
    prompt = builder.build(chat(messages, tools)).text
    assert json.dumps([messages, tools]) == sent
    shown = list(dict.fromkeys(WORD.findall(prompt)))
    faults = [f"lost {word}" for word in WORD.findall(sent) if word not in shown]
    results = [generator.result_of[word] for word in shown if word in generator.result_of]
    if results != [word for word in shown if word in results]:
        faults.append("results out of order")
    return faults and [*faults, sent, prompt]


def broken_prefixes(builder, template, rng):
    """Where the bare template keeps the prefix in a plain conversation, an agent's session keeps it too."""
    reasoning = rng.choice([None, "a thought"])
    turns = 2
    # Text beside calls has to move, where the template would drop it once the assistant has answered.
    moves_text = builder.capabilities.text_with_calls and not builder.capabilities.text_with_answered_calls
    if moves_text or not _keeps_prefix(builder, template, reasoning, _NEW_TURN):
        turns = 1
    if not _keeps_prefix(builder, template, reasoning, _TOOL_LOOP):
        return []
    requests = Generator(rng).session(reasoning=reasoning, turns=turns)
    prompts = [builder.build(chat(messages, [TIDE])).text for messages in requests]
    return [[earlier, later] for earlier, later in pairwise(prompts) if not _extends(earlier, later)]


# The lengths of the plain conversation at which a request is sent.
_TOOL_LOOP = (2, 4, 6)
_NEW_TURN = (6, 8)


def _keeps_prefix(builder, template, reasoning, lengths):
    """`template` is a `ChatTemplate`. Where it renders no calls, plain turns stand in for the steps."""
    capabilities = builder.capabilities
    thought = dict.fromkeys(["reasoning_content", "thinking", "reasoning"], reasoning) if reasoning else {}
    messages = [say("system", "W0W"), say("user", "W1W")]
    for number in (2, 3):
        if capabilities.arguments:
            call_id = f"call0000{number}"
            arguments = "{}" if capabilities.arguments.name == "TEXT" else {}
            calls = {"tool_calls": [call(call_id, arguments)], **capabilities.blank_content}
            messages += [{"role": "assistant", **calls, **thought}]
            messages += [say("tool", f"W{number}W", tool_call_id=call_id, name="tide")]
        else:
            messages += [say("assistant", "Yes.", **thought), say("user", f"W{number}W")]
    messages += [say("assistant", "Yes.", **thought), say("user", "W4W")]
    for message in messages:
        if message["role"] not in capabilities.string_roles and message.get("content"):
            message["content"] = [{"type": "text", "text": message["content"]}]
    variables = {"tools": [TIDE], "add_generation_prompt": True}
    start = 0 if capabilities.system else 1
    with suppress(Exception):
        prompts = [template.render(messages[start:length], variables).text for length in lengths]
        return all(starmap(_extends, pairwise(prompts)))
    return True


def _extends(earlier, later):
    """The generation prompt doesn't count: many templates don't begin a past turn with it."""
    *_, last_word = WORD.finditer(earlier)
    return later.startswith(earlier[: last_word.end()])
