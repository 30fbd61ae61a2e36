"""A template that writes no past calls is read by the syntax that its prompt teaches."""

import json
from functools import cache

import pytest

from app.grammar import ToolUse
from parsers import Parser, get_family
from parsers.derivation.selection import CallSupport, family_of
from parsers.parser_events import Outcome
from parsers.vocabulary import SINGLE_BYTES
from tests.grammar.models import Constrained
from tests.grammar.test_calls import BAD, GOOD, TOOLS, written
from tests.parsers.harness import read
from tests.support.invented import FENCED_LIST, PYTHON_DICT, teaching
from tests.support.read_back import renamed, template_of

DIM, PUT = '{"level": 4}', '{"path": "a", "text": "b"}'
CALLS = [("dim", {"level": 4}), ("put", {"path": "a", "text": "b"})]
OBJECTS = [f'{{"name": "dim", "arguments": {DIM}}}', f'{{"name": "put", "arguments": {PUT}}}']
LIST = f"[{', '.join(OBJECTS)}]"
EXAMPLE = '{"name": <tool-name>, "arguments": <args>}'


def each(before, after=""):
    return "\n".join(before + text + after for text in OBJECTS)


# A template, and what its model writes for `CALLS`.
TAUGHT = {
    "a Python dict": (
        PYTHON_DICT,
        "<run>\n{'arguments': {'level': 4}, 'name': 'dim'}\n</run>\n"
        "<run>\n{'arguments': {'path': 'a', 'text': 'b'}, 'name': 'put'}\n</run>",
    ),
    "a fenced list": (FENCED_LIST, f"```\n[\n    {OBJECTS[0]},\n    {OBJECTS[1]}\n]\n```"),
    "a bare object": (teaching(f"Reply with {EXAMPLE}. Say no more."), each("")),
    "a bare list": (teaching(f"Reply with [{EXAMPLE}, ...] alone."), LIST),
    "a fenced object": (teaching(f"Reply so:\n```json\n{EXAMPLE}\n```"), each("```json\n", "\n```")),
    "a named fence": (teaching(f"Reply so:\n```tool\n{EXAMPLE}\n```"), each("```tool\n", "\n```")),
    "a fence that only quotes": (
        teaching(f"So:\n```xml\n<run>{EXAMPLE}</run>\n```"),
        each("<run>", "</run>"),
    ),
    "an example in tags": (teaching(f"<example>\n<run>{EXAMPLE}</run>\n</example>"), each("<run>", "</run>")),
    "markers of other shapes": (teaching(f"So: @@GO@@{EXAMPLE}@@HALT@@"), each("@@GO@@", "@@HALT@@")),
    "a lone marker": (teaching(f"Write <|go|>[{EXAMPLE}] for that."), f"<|go|>{LIST}"),
    "two markers first": (
        teaching(f"So:\n<|act_start|><|kit|>\n{EXAMPLE}<|act_end|>"),
        each("<|act_start|><|kit|>\n", "<|act_end|>"),
    ),
    "a word before the list": (teaching(f"Format them as toolbox[{EXAMPLE}, ...]"), f"toolbox{LIST}"),
    "a section": (teaching(f"So:\n<runs>\n{EXAMPLE}\n...\n</runs>"), f"<runs>\n{each('')}\n</runs>"),
    "two calls": (teaching(f"So:\n<run>{EXAMPLE}</run>\n<run>{EXAMPLE}</run>"), each("<run>", "</run>")),
    "doubled braces": (teaching(f"So: <RUN>[{{{EXAMPLE}}}, {{{EXAMPLE}}}]</RUN>"), f"<RUN>{LIST}</RUN>"),
    "a list in an object": (teaching(f'So:\n{{\n  "steps": [{EXAMPLE}]\n}}'), f'{{\n "steps": {LIST}\n}}'),
    "other keys": (
        teaching('So: <run>{"tool": "its name", "with": {"a": 1}}</run>'),
        f'<run>{{"tool": "dim", "with": {DIM}}}</run><run>{{"tool": "put", "with": {PUT}}}</run>',
    ),
    "an id": (
        teaching('So: <run>{"call_id": <number>, "name": <name>, "arguments": <args>}</run>'),
        each("<run>", "</run>").replace('{"name"', '{"call_id": "7", "name"'),
    ),
    "an example of results too": (
        teaching(f'<run>{EXAMPLE}</run>\n\nYou get <got>{{"name": <tool-name>, "result": {{}}}}</got>'),
        each("<run>", "</run>"),
    ),
    "the name in a tag": (
        teaching('So: <use=some_function_name>{"key": "value"}</use>'),
        f"<use=dim>{DIM}</use><use=put>{PUT}</use>",
    ),
    "the name as an element": (
        teaching("So:\n<use>\n<name>tool name</name>\n<arguments>{...}</arguments>\n</use>"),
        f"<use>\n<name>dim</name>\n<arguments>{DIM}</arguments>\n</use>\n"
        f"<use>\n<name>put</name>\n<arguments>{PUT}</arguments>\n</use>",
    ),
    "a marker before each part": (
        teaching("So: [DO]tool_name[WITH]{...}"),
        f"[DO]dim[WITH]{DIM}[DO]put[WITH]{PUT}",
    ),
    "labels": (
        teaching("Use this form:\nAction: $TOOL_NAME\nAction Input: $ARGS"),
        f"Action: dim\nAction Input: {DIM}\nAction: put\nAction Input: {PUT}",
    ),
    "a label for the object": (teaching(f"Format:\nTOOL_CALL: {EXAMPLE}"), each("TOOL_CALL: ")),
    "signs": (teaching(f"Format:\n>>>{EXAMPLE}"), each(">>>")),
    "markers of several words": (
        teaching(f"Format: [TOOL CALL]{EXAMPLE}[END TOOL CALL]"),
        each("[TOOL CALL]", "[END TOOL CALL]"),
    ),
    "keywords": (
        teaching("So: <py>[first(key=value, ...), second(more)]</py>"),
        '<py>[dim(level=4), put(path="a", text="b")]</py>',
    ),
    "tagged values": (
        teaching('So:\n<all>\n<use tool="$NAME">\n<arg key="$KEY">$VALUE</arg>\n...\n</use>\n</all>'),
        '<all>\n<use tool="dim">\n<arg key="level">4</arg>\n</use>\n'
        '<use tool="put">\n<arg key="path">a</arg>\n<arg key="text">b</arg>\n</use>\n</all>',
    ),
    "keys in tags": (
        teaching("So:\n<do>function_name\n<k>a key</k>\n<v>its value</v>\n</do>"),
        "<do>dim\n<k>level</k>\n<v>4</v>\n</do>\n<do>put\n<k>path</k>\n<v>a</v>\n<k>text</k>\n<v>b</v>\n</do>",
    ),
    "markers in words": (
        teaching(f"Wrap each call in <run></run> tags. It has this shape: {EXAMPLE}"),
        each("<run>", "</run>"),
    ),
    "a section in words": (
        teaching(f"For calls, first print <all>\nEach looks so: <run>{EXAMPLE}</run>\nThen print </all>"),
        f"<all>\n{each('<run>', '</run>')}\n</all>",
    ),
    "only words": (teaching("To call tools, write <|go|> followed by a JSON list of them."), f"<|go|>{LIST}"),
    "only words, with tags": (
        teaching("For each call, put a JSON object with its name and arguments within <run></run> tags."),
        each("<run>\n", "\n</run>"),
    ),
}
every_instruction = pytest.mark.parametrize("name", TAUGHT)


@cache
def selected(source):
    return family_of(template_of(source))


@every_instruction
def test_what_a_prompt_teaches_is_read(name):
    source, output = TAUGHT[name]
    selection = selected(source)
    assert selection.calls is CallSupport.KNOWN
    assert selection.call_instructions
    for text in (output, selection.family.write_calls([(*call, None) for call in CALLS])):
        run = read(selection.family, text)
        assert (run.content, run.calls) == ("", CALLS)


@pytest.mark.sampled(6)
# Only their name tells the tags around an example from markup.
@pytest.mark.parametrize("name", [name for name in TAUGHT if name != "an example in tags"])
def test_with_every_marker_renamed(name):
    source, output = map(renamed, TAUGHT[name])
    run = read(selected(source).family, output)
    assert (run.content, run.calls) == ("", CALLS)


@pytest.mark.sampled(6)
@every_instruction
def test_a_forced_call_is_made_in_that_syntax(name):
    forced = Constrained(selected(TAUGHT[name][0]).family, ToolUse(TOOLS, "required"), markers="text")
    output = written(forced, ("tide.now", {}), ("tide", GOOD | {"port": "Brest"}))
    assert forced.accepts(output)
    assert [call.name for call in forced.parse(output).calls] == ["tide.now", "tide"]
    assert not forced.accepts(written(forced, BAD[2]))


@pytest.mark.parametrize(
    "instructions",
    [
        "",
        "Give a call's parameters as JSON.",
        "Call tools with <run>.",
        "The results come as a JSON list within <got></got> tags.",
        "Never write a call as a JSON list within <run></run> tags.",
        'Each tool is given as {"name": <name>, "description": <text>, "parameters": <schema>}.',
        f"Write <run>{EXAMPLE}</run>, or else <go>{EXAMPLE}</go>.",
        f'Reply with {{"mood": "calm", "next": {EXAMPLE}}}.',
        f"Calls need <run>. They look so: {EXAMPLE}",
        f"So: {EXAMPLE}</run>",
        "In Python, print(end=None) prints a line.",
    ],
)
def test_calls_stay_unread_where_there_is_doubt(instructions):
    selection = selected(teaching(instructions))
    assert (selection.calls, selection.call_instructions) == (CallSupport.UNREAD, "")


@pytest.mark.parametrize("fence", ["```", "```json", ""])
def test_a_fence_may_vary(fence):
    run = read(selected(FENCED_LIST).family, f"{fence}\n{LIST}\n{fence[:3]}".strip())
    assert (run.content, run.calls) == ("", CALLS)


@pytest.mark.parametrize(
    "text", ['```json\n[{"name": "Ada", "age": 36}]\n```', "```\n[1, 2]\n```", "[] is an empty list."]
)
def test_a_code_block_is_no_call(text):
    run = read(selected(FENCED_LIST).family, text)
    assert (run.content, run.calls) == (text, [])


def test_a_declared_family_reads_its_own_syntax():
    source = PYTHON_DICT.replace("run>", "tool_call>")
    assert selected(source).family.calls.openers == get_family("hermes").calls.openers


def test_instructions_count_for_more_than_an_architecture_and_less_than_a_flag():
    template = template_of(PYTHON_DICT)
    assert family_of(template, ["Lfm2ForCausalLM"]).family.calls.opener == "<run>"
    flagged = family_of(template, (), None, "mistral")
    assert (flagged.family.calls, flagged.call_instructions) == (get_family("mistral").calls, "")


def test_glm_4_0414_writes_each_call_as_a_turn():
    source = "{# <|assistant|> <|observation|> metadata # 可用工具 #}" + teaching("")
    family = selected(source).family
    calls = f"dim\n{DIM}<|assistant|>put\n{PUT}"
    for text, content in ((calls, ""), (f"On it.<|assistant|>{calls}", "On it.")):
        run = read(family, text)
        assert (run.content, run.calls) == (content, CALLS)
    for text in ("dim\nis a tool.", 'Result\n{"level": 4}'):
        assert read(family, text).content == text


@pytest.mark.parametrize("text", ["[]", "```\n[]\n```", "```json\n[ ]\n```\n"])
def test_an_empty_list_says_that_there_is_no_call(text):
    run = read(selected(FENCED_LIST).family, text)
    assert (run.content, run.calls) == ("", [])
    assert read(selected(TAUGHT["a bare list"][0]).family, text).content == text


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda call: json.dumps(call).replace("/", "\\/")])
def test_a_dict_that_was_taught_is_no_slip(spell):
    arguments = {"path": "it's a/b 🦜", "text": None}
    output = f"<run>\n{spell({'arguments': arguments, 'name': 'put'})}\n</run>"
    (call,) = (
        Parser(selected(PYTHON_DICT).family, SINGLE_BYTES, tools={"put": {}}).parse(output.encode()).calls
    )
    assert (json.loads(call.arguments), call.outcome) == (arguments, Outcome.WHOLE)


@pytest.mark.parametrize("name", ["a fenced list", "a bare list", "a fenced object"])
def test_a_strict_call_does_not_pass_as_prose(name):
    strict = Constrained(selected(TAUGHT[name][0]).family, ToolUse(TOOLS, "auto"), markers="text")
    assert strict.accepts("```\n[1, 2]\n```")
    assert strict.accepts(written(strict, ("tide", {"port": "Brest", "days": 2})))
    assert not strict.accepts(written(strict, BAD[2]))
