"""JSON that keeps to a schema. The prompt doesn't mention JSON, so only the grammar can bring it about."""

import json
from typing import Any

import jsonschema_rs

from app.check.checks.thinking import reasoned_reply
from app.check.findings import PoorAnswer, Skipped, quoted
from app.check.replies import SeenReply
from app.check.subject import THINKING_ON, Subject

_PROMPT = "The ferry reaches the port of Bergen at hour 17. Which port does it reach, and at which hour?"
# Every value is bounded, so that even a poor model comes to an end.
_SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Brest", "Bergen", "Cádiz"]},
        "hour": {"type": "integer", "minimum": 0, "maximum": 23},
        "berth": {"type": "string", "pattern": "^[A-F][0-9]$"},
    },
    "required": ["port", "hour", "berth"],
    "additionalProperties": False,
}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "arrival", "schema": _SCHEMA}}
_BEGINNING = '{"port":'


async def schema(subject: Subject) -> str:
    return _judge(await subject.ask(_PROMPT, 64, response_format=_FORMAT))


async def schema_after_thinking(subject: Subject) -> str:
    await reasoned_reply(subject)
    return _judge(await subject.ask(_PROMPT, 64, response_format=_FORMAT, stream=True, **THINKING_ON))


def _judge(reply: SeenReply) -> str:
    content = reply.choice.content
    compact = "".join(content.split())
    if reply.choice.finish_reason == "length" and _BEGINNING.startswith(compact[: len(_BEGINNING)]):
        raise Skipped(f"The reply ran out of tokens before its JSON was whole: {quoted(content)}.")
    if problem := misfit(content, _SCHEMA) or reply.choice.schema_error:
        raise reply.fault(f"The answer {quoted(content)} doesn't keep to the schema: {problem}.")
    value = json.loads(content)
    shown = json.dumps(value, ensure_ascii=False)
    if (value["port"], value["hour"]) != ("Bergen", 17):
        raise PoorAnswer(f"{shown} fits the schema, but the prompt says Bergen and 17.")
    return f"{shown} fits the schema."


def misfit(text: str, schema: dict[str, Any]) -> str | None:
    """Why the text is not JSON that fits the schema. None if it is."""
    try:
        jsonschema_rs.validate(schema, json.loads(text))
    except json.JSONDecodeError:
        return "it is not JSON"
    except jsonschema_rs.ValidationError as error:
        return error.message
    return None
