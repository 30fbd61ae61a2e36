"""What a coding agent sends: long instructions, twenty tools, and a history of calls and their results."""

import json

_RULES = (
    "Read a file before you change it, and keep to the conventions that you find there.",
    "Prefer a small change that a reviewer can check to a large one that does more than was asked.",
    "Run the tests near your change, and say which ones you ran and what they showed.",
    "Never write a secret into a file, a log or a command line.",
    'If a command fails, read its output before you try again. Do not answer "done" unless it is.',
)
_TOPICS = ("Tone", "Planning", "Searching", "Editing", "Testing", "Git", "Dependencies", "Safety", "Reviews")
_SYSTEM_PROMPT = "You are a coding agent in the user's repository.\n" + "".join(
    f"\n## {topic}\n" + "".join(f"- {rule}\n" for rule in _RULES * 3) for topic in _TOPICS
)

_PARAMETERS = {
    "path": {"type": "string", "description": "A path, relative to the root of the repository."},
    "text": {"type": "string", "description": "The text, exactly as it should stand, with its indentation."},
    "old_text": {"type": "string", "description": "The text to replace. It must occur once in the file."},
    "pattern": {"type": "string", "description": "A regular expression, such as `def \\w+_test`."},
    "command": {"type": "string", "description": "A command line for bash."},
    "name": {"type": "string", "description": "The name, as an earlier result gave it."},
    "offset": {"type": "integer", "minimum": 1, "description": "The first line to return."},
    "limit": {"type": "integer", "minimum": 1, "maximum": 2000, "description": "The most lines to return."},
    "timeout": {"anyOf": [{"type": "number"}, {"type": "null"}], "description": "Seconds to wait."},
    "mode": {"type": "string", "enum": ["content", "files", "count"], "description": "What to return."},
    "paths": {"type": "array", "items": {"type": "string"}, "description": "The files to include."},
    "steps": {
        "type": "array",
        "items": {
            "type": "object",
            "properties": {"title": {"type": "string"}, "status": {"enum": ["pending", "active", "done"]}},
            "required": ["title", "status"],
        },
    },
}
# The first parameter of each is required.
_SIGNATURES = {
    "read_file": "path offset limit",
    "write_file": "path text",
    "edit_file": "path old_text text",
    "delete_file": "path",
    "list_folder": "path limit",
    "find_files": "pattern path limit",
    "search_text": "pattern path mode limit",
    "find_symbol": "name path",
    "run_command": "command timeout",
    "read_output": "name offset limit",
    "stop_command": "name",
    "run_tests": "paths pattern timeout",
    "run_linter": "paths mode",
    "git_status": "path",
    "git_diff": "paths mode",
    "git_commit": "text paths",
    "update_plan": "steps",
    "search_docs": "text limit",
    "start_task": "text name timeout",
    "ask_user": "text",
}


def _tool(name, parameters):
    schema = {
        "type": "object",
        "properties": {each: _PARAMETERS[each] for each in parameters},
        "required": parameters[:1],
        "additionalProperties": False,
    }
    description = f"Use this to {name.replace('_', ' ')}, in place of a shell command. " + " ".join(_RULES)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


AGENT_TOOLS = [_tool(name, signature.split()) for name, signature in _SIGNATURES.items()]


def coding_messages(conversation, steps, script):
    """Each request extends the one before by a step. Every result ends with the replay engine's script."""
    task = f"Ticket {conversation}: the areas of some shapes come out wrong. Find the cause and mend it."
    history = [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": task}]
    for number in range(steps):
        history += _step(f"{conversation}_{number}", script)
    return history


def _step(label, script):
    """About 240 tokens."""
    arguments = json.dumps({"path": f"src/shapes_{label}.py", "offset": 1, "limit": 40})
    function = {"name": "read_file", "arguments": arguments}
    call = {"id": f"call_{label}", "type": "function", "function": function}
    source = "".join(
        f'def area_{label}_{number}(shape):\n    return shape["width"] * shape["height"]\n\n'
        for number in range(6)
    )
    return [
        {"role": "assistant", "content": "That one is right. I will read the next.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": source + script},
    ]
