"""The answers to a request for decisions, as OpenAI's `Decision`."""

from collections.abc import Callable

from app.api.decisions.request import DecisionQuestion, DecisionRequest
from app.api.replies.content_log import log_decisions
from app.api.replies.reply import Reply
from app.decisions.decision_run import Answer, DecisionRun, DecisionView, prepare_decisions
from app.decisions.questions import DecisionTask
from app.generation.service import Service
from app.generation.task import Caller
from app.json_types import JsonObject

# A reply with more options, or from a body with more bytes, is made in a thread. It repeats their texts.
_INLINE_OPTIONS = 2**11
_INLINE_BYTES = 2**18


class DecisionReply(Reply[DecisionRun]):
    """Writes the answers as one value, once they have all come."""

    def __init__(
        self,
        service: Service,
        caller: Caller,
        task: DecisionTask,
        write: Callable[[DecisionView], JsonObject],
    ) -> None:
        super().__init__(service, caller)
        self._task = task
        self._write = write

    def is_large(self) -> bool:
        options = sum(len(question.options) for question in self._task.questions)
        return options > _INLINE_OPTIONS or self._caller.body_bytes > _INLINE_BYTES

    async def _prepare(self, run_id: str | None) -> DecisionRun:
        return await prepare_decisions(self._service, self._task, self._caller, run_id)

    def _on_admitted(self) -> None:
        log_decisions(self.run.view, self._service.settings)

    def _whole(self) -> JsonObject:
        return self._write(self.run.view)


def write_decision(request: DecisionRequest, view: DecisionView) -> JsonObject:
    usage = view.usage
    return {
        "model": view.model_name,
        "answers": [_answer(question, view.answers[at]) for at, question in enumerate(request.questions)],
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }


def _answer(question: DecisionQuestion, answer: Answer | None) -> JsonObject:
    if answer is None:
        return {"type": "refusal", "name": question.name}
    head, shares = {"type": question.type, "name": question.name}, answer.probabilities
    if question.type == "predicate":
        return {**head, "probability": shares[0]}
    # As in vLLM, it is the likeliest label's share of the whole vocabulary.
    confidence = max(shares) * answer.label_mass
    if question.choices:
        values = [choice.value for choice in question.choices]
        options = [
            {"value": value, "probability": share} for value, share in zip(values, shares, strict=True)
        ]
        best = values[shares.index(max(shares))]
        return {**head, "choice": best, "probabilities": options, "confidence": confidence}
    levels = [
        {"value": at, "label": level.label, "probability": shares[at]}
        for at, level in enumerate(question.levels or ())
    ]
    score = sum(at * share for at, share in enumerate(shares))
    return {**head, "score": score, "probabilities": levels, "confidence": confidence}
