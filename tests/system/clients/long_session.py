"""A session whose history grows to three times the context, and what must hold of its prompts.

The agent surveys a log, page by page, and each page gives one lamp's serial number. The scripted model keeps
nothing between requests: the next page, a summary and an answer all come from what the prompt says. So an
answer has every serial number only if no compaction has lost one. It writes for Qwen3.6's template.
"""

import random
import re
from dataclasses import dataclass
from itertools import pairwise

from tests.support.replay import say
from tests.support.stub_prefix_cache import StubPrefixCache

INSTRUCTIONS = "Mind the lamps."
# The last page of each turn. The second turn alone is longer than the context.
GOALS = (15, 48, 51, 78)
QUESTIONS = [f"Survey the log up to page {goal}, and list the serial numbers." for goal in GOALS]
PAGES = range(1, GOALS[-1] + 1)
SERIALS = {page: random.Random(page).randrange(10_000, 100_000) for page in PAGES}
# The model answers this without going on with the survey.
ASIDE = "Are you still there?"
LOST = "I don't know what I was asked."

_GOAL = re.compile(r"Survey the log up to page (\d+)")
_SERIAL = re.compile(r"Lamp (\d+) is no\. (\d+)")
_MESSAGE = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", re.DOTALL)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
_FILE = re.compile(r"page-(\d+)\.txt")
_WORDS = "the wick was trimmed and oil low glass clean at dusk hall porch light dim bright smoke wind".split()  # noqa: SIM905
_LINE_WORDS = 24


@dataclass(frozen=True)
class Exchange:
    """A prompt that reached the engine, and what the model made of it."""

    prompt: str
    tokens: int
    # The pages that it asked for, or the summary that it wrote. With neither, it answered.
    pages: tuple[int, ...] = ()
    summary: str = ""


class LongSession:
    """`call` writes the call with which this client opens a file.

    A last user message that holds `summary_request` gets a summary, in the form of `summary_form`.
    """

    def __init__(self, server, project, call, summary_request=None, summary_form="{}"):
        self._call, self._summary_request, self._summary_form = call, summary_request, summary_form
        self._tokenizer = server.core.model.checkpoint.tokenizer
        self.context = server.core.config.model_config.max_model_len
        self.pages = {page: _page(page, self.context) for page in PAGES}
        for page, text in self.pages.items():
            (project / _file(page)).write_text(text)
        self.exchanges = []
        self.cache = server.core.stub.prefix_cache = StubPrefixCache(4 * self.context, self.context)
        server.core.stub.answer = self._answer

    @property
    def steps(self):
        """The exchanges that are not for a summary."""
        return [each for each in self.exchanges if not each.summary]

    @property
    def summaries(self):
        return [each for each in self.exchanges if each.summary]

    @property
    def history_tokens(self):
        """Of the pages alone."""
        return sum(len(self._tokenizer.encode(text)) for text in self.pages.values())

    def _answer(self, ids):
        prompt = self._tokenizer.decode(list(ids))
        last_asked = [text for role, text in _MESSAGE.findall(prompt) if role == "user"][-1]
        if last_asked == ASIDE:
            return say("Easy.\n</think>\n\nYes.")
        goal = max(map(int, _GOAL.findall(prompt)), default=0)
        known = serials_in(prompt)
        serials = " ".join(f"Lamp {page} is no. {known[page]}." for page in sorted(known))
        first = max(known, default=0) + 1
        pages, summary = (), ""
        if self._summary_request and self._summary_request in last_asked:
            task = f"Survey the log up to page {goal}." if goal else "No task is in this part."
            summary = f"Summary {len(self.summaries) + 1}. {task} {serials}".strip()
            text = self._summary_form.format(summary)
        elif first <= goal:
            # Every fifth page is read together with the next.
            pages = tuple(range(first, min(first + (first % 5 == 0), goal) + 1))
            text = "\n".join(self._call(_file(page)) for page in pages)
        else:
            text = serials if goal else LOST
        if prompt.endswith("<think>\n"):
            text = f"{thought(first)}\n</think>\n\n{text}"
        # A reply that the context's end cuts is of no use, and the client must ask again.
        if len(ids) + len(self._tokenizer.encode(text, add_special_tokens=False)) < self.context:
            self.exchanges.append(Exchange(prompt, len(ids), pages, summary))
        return say(text, step=64)

    def check(self, answers, *, remembers, instructions=INSTRUCTIONS, placeholder=None):
        """`remembers`: whether old pages are summarized, not dropped. A cleared one reads `placeholder`."""
        for goal, answer in zip(GOALS, answers, strict=True):
            told = serials_in(answer)
            expected = {page: SERIALS[page] for page in range(1, goal + 1) if remembers or page in told}
            assert goal in told, answer
            assert told == expected, answer
        assert bool(self.summaries) == remembers
        self.check_prompts(instructions, placeholder)

    def check_prompts(self, instructions=INSTRUCTIONS, placeholder=None):
        assert self.history_tokens >= 3 * self.context
        read = [page for step in self.steps for page in step.pages]
        assert read == list(PAGES), read
        for each in self.exchanges:
            assert each.tokens < self.context
            self._check_calls(each.prompt, placeholder)
        system = _system(self.steps[0].prompt)
        assert instructions in system
        questions, question, summary, newest = iter(QUESTIONS), None, "", ()
        for before, each in pairwise([None, *self.exchanges]):
            if each.summary:
                summary = each.summary
                continue
            # After a compaction, Codex sends some of its instructions further down.
            assert _holds(each.prompt, system)
            assert summary in each.prompt
            question = question or next(questions)
            assert question in each.prompt or _GOAL.match(question)[0] in summary
            for page in newest:
                # A summary that was written just now may stand for the newest result too.
                assert _holds(each.prompt, self.pages[page]) or page in serials_in(before.summary)
            newest = each.pages
            if not each.pages:
                question = None

    def _check_calls(self, prompt, placeholder):
        """Each call is followed by its own result, and no result stands alone."""
        calls = []
        for role, text in _MESSAGE.findall(prompt):
            results = _RESULT.findall(text) if role == "user" else []
            assert len(results) == len(calls), f"{calls} are followed by {text[:200]!r}"
            for call, result in zip(calls, results, strict=True):
                if result.strip() != placeholder:
                    page = int(_FILE.search(call)[1])
                    assert _holds(result, self.pages[page]), f"page {page} has the result {result[:200]!r}"
            calls = _CALL.findall(text) if role == "assistant" else []
        assert not calls

    def report(self, capsys, floor):
        """Print the share of prompt tokens that the cache served, which must reach `floor`."""
        with capsys.disabled():
            print(
                f"\n  cached: {self.cache.share:.1%} of {self.cache.prompt_tokens:,} prompt tokens,",
                f"in {len(self.steps)} steps and {len(self.summaries)} summaries;",
                f"pages: {self.history_tokens:,} tokens; context: {self.context:,};",
                f"longest prompt: {max(each.tokens for each in self.exchanges):,}",
            )
        assert self.cache.share >= floor


def serials_in(text):
    return {int(page): int(serial) for page, serial in _SERIAL.findall(text)}


def thought(page):
    """The model's reasoning when this page is next."""
    return f"Thinking before page {page}: {' '.join(random.Random(-page).choices(_WORDS, k=40))}."


def _file(page):
    return f"page-{page}.txt"


def _page(page, context):
    """About 4% of the context, give or take a quarter."""
    rng = random.Random(page)
    count = round(context * rng.uniform(0.028, 0.046) / _LINE_WORDS)
    lines = [" ".join(rng.choices(_WORDS, k=_LINE_WORDS)) for _ in range(count)]
    lines.insert(rng.randrange(count), f"Lamp {page} is no. {SERIALS[page]}.")
    return "\n".join(lines)


def _holds(text, part):
    """Line by line, since Claude Code numbers the lines of a file."""
    return all(line in text for line in part.splitlines())


def _system(prompt):
    role, text = _MESSAGE.match(prompt).groups()
    assert role == "system"
    return text
