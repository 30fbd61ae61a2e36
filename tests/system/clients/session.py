"""A scripted session, the same for every agent, and what must hold of the prompts that the engine gets.

The model's replies are queued in the stub engine, so the prompts hold only what the client sent.
They are written for Qwen3.6's template.
"""

import io
import random
import re
from dataclasses import dataclass
from itertools import pairwise

from PIL import Image

from tests.support.replay import say

FILES = {
    "hall.txt": "The hall lamp burns at 80 lumens.",
    "porch.txt": "The porch lamp is out.",
    "upstairs/attic.txt": "The attic lamp flickers.",
    "cellar.txt": "The cellar has only a candle.",
    "shed.txt": "The shed has a lantern.",
}
SCREENSHOT = "panel.png"
NOTE = "[An image was left out: this model reads only text.]"
BASE64 = re.compile(r"base64,|[A-Za-z0-9+/]{100}")


@dataclass(frozen=True)
class Step:
    """One reply of the model's. It opens each of `files` with a call of its own."""

    reasoning: str
    text: str = ""
    files: tuple[str, ...] = ()


TURNS = {
    "Which lamps need care?": [
        Step("Two rooms come first.\n\nI can read both at once.", files=("hall.txt", "porch.txt")),
        Step(
            "The panel may show more, at 20 °C.",
            "I will look at the panel.",
            (SCREENSHOT, "upstairs/attic.txt"),
        ),
        Step("That is all three.", "The porch and the attic."),
    ],
    "And outside the rooms?": [
        Step("There are two more files.", files=("shed.txt", "cellar.txt")),
        Step("Neither is wired.", "A lantern and a candle."),
    ],
    "Is that everything?": [Step("Nothing is left to read.", "Yes, that is everything.")],
}
QUESTIONS = list(TURNS)
ANSWERS = [steps[-1].text for steps in TURNS.values()]
STEPS = [step for steps in TURNS.values() for step in steps]
TURN_STARTS = [STEPS.index(steps[0]) for steps in TURNS.values()]


class Session:
    """`call` writes the call with which this client opens a file. `note` should stand for the screenshot."""

    def __init__(self, server, project, call, note=NOTE):
        self._server, self._call = server, call
        self._results = FILES | {SCREENSHOT: note}
        (project / "upstairs").mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        (project / SCREENSHOT).write_bytes(_screenshot())
        stub = server.core.stub
        stub.received.clear()
        stub.queued.clear()
        stub.queued.extend(say(self._output(step), step=3) for step in STEPS)

    def prompts(self):
        return [self._server.core.model.checkpoint.tokenizer.decode(ids) for ids in self._prompt_ids()]

    def check(self, *, preserves_thinking):
        """`preserves_thinking`: whether the template keeps the reasoning from before the last question."""
        ids, prompts = self._prompt_ids(), self.prompts()
        assert len(ids) == len(STEPS), "the client made a request that the script doesn't have"
        for at, prompt in enumerate(prompts):
            first_kept = 0 if preserves_thinking else max(start for start in TURN_STARTS if start <= at)
            self._check_history(prompt, STEPS[:at], first_kept)
        assert re.findall("|".join(map(re.escape, QUESTIONS)), prompts[-1]) == QUESTIONS
        for before, after in pairwise(range(len(STEPS))):
            if preserves_thinking or after not in TURN_STARTS:
                assert prompts[after].startswith(prompts[before] + self._output(STEPS[before]))
                assert ids[after][: len(ids[before])] == ids[before]
            else:
                # A new question makes the template drop the last turn's reasoning. All before it stays.
                assert prompts[after].startswith(prompts[before].partition("<think>")[0])

    def _prompt_ids(self):
        return [list(request.prompt_token_ids) for request in self._server.core.stub.received]

    def _check_history(self, prompt, steps, first_kept):
        assert not BASE64.search(prompt)
        *past, _generation_prompt = prompt.split("<|im_start|>assistant\n")[1:]
        for at, (step, rendered) in enumerate(zip(steps, past, strict=True)):
            reply, _, following = rendered.partition("<|im_end|>")
            if at >= first_kept:
                assert reply == f"<think>\n{self._output(step)}"
            else:
                assert reply == self._answer(step)
            results = re.findall("<tool_response>(.*?)</tool_response>", following, re.DOTALL)
            for name, result in zip(step.files, results, strict=True):
                assert self._results[name] in result, f"{result!r} stands with the call for {name}"

    def _output(self, step):
        return f"{step.reasoning}\n</think>\n\n{self._answer(step)}"

    def _answer(self, step):
        calls = "\n".join(self._call(name) for name in step.files)
        return f"{step.text}\n\n{calls}".strip()


def _screenshot():
    """Noise, so that its base64 is long and like no other text."""
    file = io.BytesIO()
    Image.frombytes("RGB", (64, 48), random.Random(0).randbytes(64 * 48 * 3)).save(file, "PNG")
    return file.getvalue()
