"""The cases are model-written, some after faults that were reported against other servers."""

import json

import pytest

from app.prompt import TooMuchWork
from app.prompt.template.chat_template import ChatTemplate
from app.prompt.tools.tool_fitting import ToolFitter
from tests.prompt.samples import chat, say
from tests.support.templates import TEMPLATES

HELLO = [say("user", "Hi.")]
# It adds a parameter's type to a string, so it fails on one that has a list of types or none.
NEEDS_TYPES = (
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}\n"
    "{% for name, p in t.function.parameters.properties.items() %}"
    "{{ name + ' (' + p.type + ') ' + p.description }}\n{% endfor %}{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)
HARBOUR = {"type": "object", "properties": {"harbour": {"type": "string"}}}


def tool(properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {
        "type": "function",
        "function": {"name": "find", "description": "Finds.", "parameters": parameters},
    }


def text(builder, *tools):
    return builder.build(chat(HELLO, list(tools))).text


def test_a_reference_is_inlined_in_the_templates_own_notation(builder_for):
    prompt = text(builder_for("gptoss"), tool({"filter": {"$ref": "#/$defs/F"}}, **{"$defs": {"F": HARBOUR}}))
    assert prompt == text(builder_for("gptoss"), tool({"filter": HARBOUR}))
    assert "harbour?:" in prompt


def test_an_optional_value_keeps_its_type(builder_for):
    optional = tool({"port": {"anyOf": [{"type": "string"}, {"type": "null"}]}})
    assert "port?: string | null" in text(builder_for("gptoss"), optional)


def test_only_the_parameter_that_the_template_refuses_is_written_as_json(builder_for):
    fortnight = {"type": "integer", "enum": [1, 7], "default": 1, "description": "Days."}
    prompt = text(
        builder_for("gptoss"), tool({"fortnight": fortnight, "side": {"type": "string", "enum": ["a", "b"]}})
    )
    assert '// Days. Schema: {"enum": [1, 7], "default": 1}\nfortnight?: number,\nside?: "a" | "b"' in prompt


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": ["string", "null"]}, 'harbour (string) Schema: {"type": ["string", "null"]}'),
        ({"enum": [1, 7]}, 'harbour (number) Schema: {"enum": [1, 7]}'),
        ({"type": "string"}, "harbour (string) \n"),
        (True, "harbour (string) Any value."),
    ],
)
def test_a_schema_that_makes_a_template_raise_is_shown(builder_for, schema, shown):
    assert shown in text(builder_for(NEEDS_TYPES), tool({"harbour": schema}))


def test_a_property_that_is_named_like_a_keyword_is_not_taken_for_it(builder_for):
    template = NEEDS_TYPES.replace("items() %}", "items() if name != 'type' %}").replace(" (", " (type ")
    prompt = text(
        builder_for(template),
        tool({name: {"type": "string", "description": ""} for name in ("type", "port")}),
    )
    assert 'More of the parameters: {"properties": {"type": {"type": "string"' in prompt


def test_a_recursive_definition_is_written_once(builder_for):
    node = {"type": "object", "properties": {"harbour": {"$ref": "#/$defs/Node"}}}
    prompt = text(
        builder_for("gemma4"), tool({"tree": {"$ref": "#/$defs/Node"}}, **{"$defs": {"Node": node}})
    )
    assert prompt.count("harbour") == 1
    assert json.dumps({"$defs": {"Node": node}}) in prompt


def test_definitions_that_double_at_each_level_are_not_inlined(builder_for):
    definitions = {"D0": HARBOUR}
    for level in range(1, 40):
        definitions[f"D{level}"] = {"properties": {name: {"$ref": f"#/$defs/D{level - 1}"} for name in "ab"}}
    sent = tool({"top": {"$ref": "#/$defs/D39"}}, **{"$defs": definitions})
    prompt = text(builder_for("gptoss"), sent)
    assert prompt.count("harbour") == 1
    assert len(prompt) < 2 * len(json.dumps(sent))


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "qwen3_coder", NEEDS_TYPES])
@pytest.mark.parametrize("odd", [None, 3, "harbour", [[]], {"a": 1}])
def test_a_malformed_schema_is_shown_too(builder_for, template, odd):
    keywords = (
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "anyOf",
        "allOf",
        "$ref",
        "$defs",
        "description",
    )
    for keyword in keywords:
        inner = {"default": "quay", keyword: odd}
        for sent in (
            tool({"port": inner}),
            {"type": "function", "function": {"name": "f", "parameters": inner}},
        ):
            assert "quay" in text(builder_for(template), sent)


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder", "qwen3_6"])
def test_a_tool_that_the_template_renders_whole_is_left_alone(builder_for, smollm2, name):
    properties = {
        "type": {"type": "string", "title": "Type", "description": 'A "kind",\nor <none>: 潮 C:\\new'},
        "side": {"type": "string", "enum": ["port", "star-board"]},
        "marks": {"type": "array", "items": {"type": "string"}},
        "place": HARBOUR,
    }
    sent = tool(properties, required=["type"], additionalProperties=False)
    if name == "gemma4":
        properties["kind"] = properties.pop("type")
    source = (TEMPLATES / f"{name}.jinja").read_text()
    expected = smollm2.apply_chat_template(
        HELLO, [sent], chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert text(builder_for(name), sent) == expected


def test_tools_that_a_template_refuses_together_are_listed_in_the_system_message(builder_for):
    template = "{% if tools and tools[1:] %}{{ raise_exception('One tool.') }}{% endif %}" + NEEDS_TYPES
    prompt = text(builder_for(template), tool({"harbour": {}}), tool({"quay": {}}))
    assert "harbour" in prompt
    assert "quay" in prompt


def counting_fitter():
    template = ChatTemplate(NEEDS_TYPES, {})
    rendered = []

    def render(each):
        rendered.append(each)
        try:
            return template.render(HELLO, {"tools": [each]}).text
        except Exception:
            return ""

    return ToolFitter(render), rendered


def test_a_tool_is_fitted_once():
    fitter, rendered = counting_fitter()
    with pytest.raises(TooMuchWork):
        fitter.fit([tool({"port": True})], cached_only=True)
    forms = fitter.fit([tool({"port": True})])
    rendered.clear()
    assert fitter.fit([tool({"port": True})], cached_only=True) == forms
    assert rendered == []


def test_the_work_for_one_request_is_bounded_and_gives_the_same_forms_again(monkeypatch):
    monkeypatch.setattr("app.prompt.tools.tool_fitting._MAX_RENDERS", 20)
    fitter, rendered = counting_fitter()
    tools = [tool({f"port{number}": True}) for number in range(50)]
    forms = fitter.fit(tools)
    assert len(rendered) < 40
    assert all(f"port{number}" in json.dumps(form) for number, form in enumerate(forms))
    assert fitter.fit(tools) == forms


def test_a_large_tool_takes_few_prompts_and_a_huge_one_none():
    for count, max_rendered_bytes in ((1000, 2**23), (10_000, 0)):
        fitter, rendered = counting_fitter()
        rendered.clear()
        (form,) = fitter.fit([tool({f"port{n}": {"anyOf": [{"const": n}]} for n in range(count)})])
        assert f"port{count - 1}" in json.dumps(form)
        assert len(json.dumps(rendered)) - 2 <= max_rendered_bytes


def test_a_fitted_tool_is_known_only_in_its_scope():
    fitter, _ = counting_fitter()
    fitter.fit([tool({"port": True})], scope="a")
    with pytest.raises(TooMuchWork):
        fitter.fit([tool({"port": True})], scope="b", cached_only=True)
