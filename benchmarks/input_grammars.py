"""Measures what a custom tool's grammar costs, beside a strict tool with one free string.

    python -m benchmarks.input_grammars [GRAMMAR.lark INPUT.txt]

Each input is written as a call under `auto`, and tokenized by SmolLM3's tokenizer. Times are CPU times. A new
grammar is built once and then cached, and the engine compiles it for each request.
"""

import json
import sys
from pathlib import Path
from time import thread_time

from transformers import AutoTokenizer

from app.api.fields.tool_fields import CUSTOM_TOOL_PARAMETERS
from app.engine.grammar_matcher import Matcher
from app.grammar import ToolUse
from app.grammar.grammar_builder import GrammarBuilder
from app.prompt import InputGrammar, Tool
from benchmarks.schemas import spread
from parsers import Start, Vocabulary, get_family
from tests.grammar.inputs.input_samples import EDITS, LISTS
from tests.support.templates import SMOLLM3

FAMILIES = [get_family("hermes"), get_family("qwen_xml")]


def cases():
    """A name, a grammar and an input. The inputs hold the lines of this file, up to its functions."""
    if len(sys.argv) == 3:
        grammar, text = (Path(name).read_text() for name in sys.argv[1:])
        return [("no grammar", None, text), (sys.argv[1], grammar, text)]
    lines = Path(__file__).read_text().partition("\ndef ")[0].splitlines()
    edit = "=== edit\nnew a.py\n" + "".join(f"+{line}\n" for line in lines) + "=== done"
    return [("no grammar", None, edit), ("regular", EDITS, edit), ("nested", LISTS, json.dumps(lines))]


def main():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM3)
    builder = GrammarBuilder(FAMILIES, Vocabulary.from_tokenizer(tokenizer))
    for name, definition, text in cases():
        grammar = definition and InputGrammar("lark", definition)
        use = ToolUse([Tool("run", parameters=CUSTOM_TOOL_PARAMETERS, strict=True, grammar=grammar)])
        for number, family in enumerate(FAMILIES):
            started = thread_time()
            constraint = builder.build(number, Start.CLOSED, use, None)
            built = thread_time()
            matcher = Matcher(builder.tokens, constraint.grammar, [tokenizer.eos_token_id])
            matcher.mask()
            compiled = thread_time()
            call, masks = family.write_calls([("run", {"input": text}, None)]), []
            for token in [*tokenizer.encode(call, add_special_tokens=False), tokenizer.eos_token_id]:
                before = thread_time()
                mask = matcher.mask()
                masks.append(thread_time() - before)
                assert mask[token // 32] >> token % 32 & 1 and matcher.advance([token]), matcher.error
            print(
                f"{name}, {family.name}: build {(built - started) * 1000:.0f} ms, "
                f"compile {(compiled - built) * 1000:.1f} ms, {len(masks)} masks in {spread(masks)}"
            )


if __name__ == "__main__":
    main()
