"""From a pooling task to the engine's requests: one for each vector."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace

from app.engine.engine_request import EngineRequest, LoraAdapter, Pooling
from app.engine.sampling_options import Sampling
from app.errors import ApiError
from app.generation.planning import MAX_BATCH_TOKENS, cache_salt, too_many_prompts
from app.generation.task import Caller, Task
from app.pooling.model import PoolingModel
from app.pooling.prompts import PairPrompt, PoolingPrompts
from app.pooling.task import PoolingTask
from app.settings import Settings
from app.work import checkpoint


@dataclass(slots=True)
class PoolingPlanner:
    """Does no I/O and changes nothing that it is given, so it may run in a thread."""

    task: PoolingTask
    caller: Caller
    model: PoolingModel
    max_model_len: int
    settings: Settings
    # A cross-encoder reads a query with each document. Any other model embeds the queries, then the inputs.
    joins_pairs: bool
    lora: LoraAdapter | None
    data_parallel_rank: int | None

    @property
    def params(self) -> list[str]:
        """For each request, the place in the body that it comes from."""
        alone = () if self.joins_pairs else self.task.queries
        return [each.param for each in (*alone, *self.task.inputs)]

    @property
    def adjusted(self) -> dict[str, object]:
        if (self.task.truncate_prompt or 0) > self.max_model_len:
            return {**self.task.adjusted, "truncate_prompt_tokens": self.max_model_len}
        return self.task.adjusted

    def requests(self) -> Iterator[EngineRequest]:
        task, caller = self.task, self.caller
        self._check_template_kwargs()
        pooling, sampling = self._pooling(), Sampling(priority=task.priority)
        salt = cache_salt(Task(prompt=(), cache_salt=task.cache_salt), caller, self.lora)
        total = 0
        for tokens, second_segment in self._prompts(salt or ""):
            checkpoint()
            # The body's limit is none here, since a query counts with each document.
            total += len(tokens)
            if total > MAX_BATCH_TOKENS:
                raise too_many_prompts(f"{MAX_BATCH_TOKENS} tokens")
            yield EngineRequest(
                prompt=array("i", tokens),
                n=1,
                max_tokens=0,
                sampling=sampling,
                pooling=replace(pooling, second_segment=second_segment),
                arrival=caller.arrival,
                request_id=caller.request_id,
                sender=caller.as_sender(),
                cache_salt=salt,
                lora=self.lora,
                data_parallel_rank=self.data_parallel_rank,
                trace_headers=caller.trace_headers,
            )

    def _prompts(self, scope: str) -> Iterator[PairPrompt]:
        task = self.task
        prompts = PoolingPrompts(task, self.model, self.max_model_len, self.settings, scope)
        if not self.joins_pairs:
            for each in (*task.queries, *task.inputs):
                yield prompts.single(each), None
        elif len(task.queries) == 1:
            yield from prompts.pairs(task.queries[0], task.inputs)
        else:
            for query, document in zip(task.queries, task.inputs, strict=True):
                yield from prompts.pairs(query, [document])

    def _check_template_kwargs(self) -> None:
        kwargs = self.task.score_template_kwargs
        if self.joins_pairs and self.model.score_template:
            self.model.score_template.check(kwargs)
        elif kwargs:
            param = "instruction" if "instruction" in kwargs else "chat_template_kwargs"
            message = f"{param} needs a cross-encoder with a score template, which --chat-template sets."
            raise ApiError(message, param=param)

    def _pooling(self) -> Pooling:
        pooling, traits = self.task.pooling, self.model.traits
        if pooling.dimensions is None or traits.is_matryoshka:
            return pooling
        if pooling.dimensions == traits.embedding_size:
            return replace(pooling, dimensions=None)
        raise ApiError(
            f"This model's embeddings have {traits.embedding_size} dimensions, and its configuration doesn't "
            "say that they can be shortened. If they can (Matryoshka), start the server with "
            """--hf-overrides '{"is_matryoshka": true}'.""",
            param="dimensions",
        )
