"""Validates the values of one choice that its grammar can't vouch for: the answer, and calls' arguments."""

from app import metrics
from app.generation.delta import Block, Delta, Transcript
from app.generation.planning import Plan
from parsers import Kind


class Validation:
    """Folds the deltas into blocks, and validates each once the next has begun or the choice ends."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._transcript = Transcript()
        self._passed = 0

    def finished_values(self, deltas: list[Delta], finish_reason: str | None) -> list[Block]:
        """Those that this step finishes. One that the token limit cuts short is never finished."""
        self._transcript.extend(deltas)
        blocks = self._transcript.blocks
        end = len(blocks) if finish_reason in ("stop", "tool_calls") else max(len(blocks) - 1, 0)
        finished, self._passed = blocks[self._passed : end], end
        return [block for block in finished if self._is_in_doubt(block)]

    async def error_in(self, block: Block) -> str | None:
        demand, compiler = self._plan.demand, self._plan.compiler
        assert demand
        if block.kind is Kind.CALL:
            assert demand.use
            tool = next(tool for tool in demand.use.tools if tool.name == block.name)
            error = await compiler.arguments_error(tool, block.text or "{}")
        else:
            assert demand.format
            error = await compiler.answer_error(demand.format, block.text)
        if error:
            metrics.SCHEMA_ERRORS.labels("arguments" if block.kind is Kind.CALL else "answer").inc()
        return error

    def _is_in_doubt(self, block: Block) -> bool:
        constraint = self._plan.constraint
        assert constraint
        if block.kind is Kind.CALL:
            return block.name in constraint.validated_tools
        return block.kind is Kind.CONTENT and constraint.validates_answer
