"""What the parser costs, on ordinary and on hostile output: `python -m benchmarks.parser_cost`.

Exits with 1 if ten times the output takes more than twenty times as long.
"""

import sys
import time
from pathlib import Path
from unittest.mock import patch

from transformers import AutoTokenizer

from parsers import Parser, Vocabulary, get_family
from parsers.machine.state_machine import Machine
from tests.parsers.harness import HEADER, TOOLS
from tests.support.templates import SMOLLM3

PROSE = "The tide at Brest turns twice a day, and the harbour's tables give both times. "
JSON_HEAD = '<tool_call>{"name": "put", "arguments": {"text": '
XML_HEAD = "<tool_call><function=put><parameter=text>\n"
# A name, a family, how the output begins, and what it then repeats.
CASES = [
    ("reasoning", "hermes", "<think>", PROSE),
    ("content", "hermes", "", PROSE),
    ("JSON string", "hermes", JSON_HEAD + '"', PROSE),
    ("bare string", "qwen_xml", XML_HEAD, PROSE),
    ("bare source code", "qwen_xml", XML_HEAD, Path(__file__).read_text()[:330]),
    ("JSON numbers", "hermes", JSON_HEAD + "[", "12, "),
    ("whole calls", "hermes", "", JSON_HEAD + '"a"}}</tool_call>\n'),
    ("newlines in reasoning", "hermes", "<think>a", "\n" * 64),
    ("whitespace before the answer", "hermes", "", " \n\t"),
    ("openers", "hermes", "<think>", "<tool_call>\n"),
    ("openers before long gaps", "qwen_xml", "", "<tool_call>" + " \t" * 150),
    ("calls with no name", "hermes", "<think>", '<tool_call>{"arguments": {"a": "'),
    ("calls with no closer", "hermes", "So ", '{"name": "put", "arguments": {"a": ['),
    ("open brackets", "hermes", JSON_HEAD, '[{"a":'),
    ("stray brackets", "pythonic", "[put(text=" + "[" * 90, "} "),
    ("one long word", "hermes", JSON_HEAD, "word"),
    ("quotes and backslashes", "hermes", JSON_HEAD + '"', '"x\\ud83d\\'),
    ("false closers", "qwen_xml", XML_HEAD, "\n</parameter>\n<parameter"),
    ("digits", "qwen_xml", "<tool_call><function=dim><parameter=level>", "123"),
    ("a long container", "qwen_xml", "<tool_call><function=dim><parameter=x>[", '"a", '),
    ("damaged heads", "glm47", "", "<tool_call></tool_call>put "),
    ("stray tags in a value", "qwen_xml", XML_HEAD, "</function></tool_call>"),
    ("unopened strings", "gemma4", "<|tool_call>call:put{text", ":a"),
    ("raw text", "mistral", "[TOOL_CALLS]put[ARGS]", PROSE),
    ("text after a call", "hermes", JSON_HEAD + '"a"}}', PROSE),
    ("one key again and again", "hermes", JSON_HEAD + "1", ', "text": 1'),
    ("near misses of closers", "qwen_xml", XML_HEAD, "</ parameter></tool></ns:function>"),
    ("heads before raw text", "qwen_xml", "", "<tool_call>\n<function=put>\nword "),
    ("a late block", "hermes", "<think></think><think>", PROSE),
    ("open elements", "minimax_m3", ']<]minimax[>[<invoke name="put">', "]<]minimax[>[<a>"),
]


def seconds(work):
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def cost(family, vocabulary, ids):
    def work():
        parser = Parser(family, vocabulary, tools=TOOLS)
        for token in ids:
            parser.feed(token)
        parser.finish(truncated=False)

    return seconds(work)


def main():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM3)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    worst = 0
    print(f"{'output':30}{'us a token':>12}{'without shortcuts':>20}{'30,000 tokens / 3,000':>24}")
    for name, family, head, unit in CASES:
        first, repeated = (tokenizer.encode(text, add_special_tokens=False) for text in (head, unit))
        short, long = (
            cost(get_family(family), vocabulary, first + (repeated * count)[:count])
            for count in (3000, 30000)
        )
        worst = max(worst, long / short)
        with patch.object(Machine, "shortcuts", lambda _: None):
            plain = cost(get_family(family), vocabulary, first + (repeated * 3000)[:3000])
        print(f"{name:30}{long / 30000 * 1e6:12.2f}{plain / 3000 * 1e6:20.2f}{long / short:24.1f}")
    family, tail = get_family("qwen_xml"), HEADER + "<think>\n"
    building = seconds(
        lambda: all(Parser(family, vocabulary, prompt_tail=tail, tools=TOOLS) for _ in range(1000))
    )
    print(f"building a parser: {building * 1000:.1f} us")
    return worst > 20


if __name__ == "__main__":
    sys.exit(main())
