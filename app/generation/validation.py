"""Validates the values of one choice that its grammar can't vouch for: the answer, and calls' arguments."""

from app import metrics, work
from app.generation.delta import Block, Delta, Transcript
from app.generation.planning import Plan
from app.grammar.grammar_request import ToolUse
from app.prompt.chat_messages import Tool
from parsers import Kind


class Validation:
    """Folds the deltas into blocks, and validates each once it has ended."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Jobs start from the task that reads the engine, which belongs to no request.
        self._sender = work.current_sender()
        self._transcript = Transcript()
        self._passed = 0

    def finished_values(self, deltas: list[Delta], finish_reason: str | None) -> list[Block]:
        """Those that this step finishes. A cut answer and a call that can't be run are never finished."""
        self._transcript.extend(deltas)
        blocks = self._transcript.blocks
        end = len(blocks)
        if blocks and finish_reason in (None, "length") and not blocks[-1].is_runnable:
            end -= 1
        finished, self._passed = blocks[self._passed : end], end
        return [block for block in finished if self._is_in_doubt(block)]

    def is_strict(self, block: Block) -> bool:
        """A forced call is held to its schema even if its tool is not strict."""
        return block.kind is not Kind.CALL or self._use.is_strict(self._tool(block))

    async def error_in(self, block: Block) -> str | None:
        grammar_request, compiler = self._plan.grammar_request, self._plan.compiler
        assert grammar_request
        if block.kind is Kind.CALL:
            error = await compiler.arguments_error(self._tool(block), block.text, self._sender)
        else:
            assert grammar_request.format
            error = await compiler.answer_error(grammar_request.format, block.text, self._sender)
        if error:
            metrics.SCHEMA_ERRORS.labels("arguments" if block.kind is Kind.CALL else "answer").inc()
        return error

    @property
    def _use(self) -> ToolUse:
        assert self._plan.grammar_request and self._plan.grammar_request.use
        return self._plan.grammar_request.use

    def _tool(self, call: Block) -> Tool:
        return next(tool for tool in self._use.tools if tool.name == call.name)

    def _is_in_doubt(self, block: Block) -> bool:
        constraint = self._plan.constraint
        assert constraint
        if block.kind is Kind.CALL:
            return block.is_runnable and block.name in constraint.validated_tools
        return block.kind is Kind.CONTENT and constraint.validates_answer
