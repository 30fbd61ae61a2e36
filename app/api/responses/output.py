"""A block of a reply as an output item."""

from app.api.exchange import new_id
from app.api.responses.free_text import free_text
from app.api.responses.request import ResponsesRequest
from app.api.responses.sealing import seal
from app.api.turns import Json
from app.generation.delta import Block
from logprobs import Speller
from parsers import Kind

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}


class Item:
    def __init__(self, block: Block, request: ResponsesRequest, speller: Speller) -> None:
        self.block = block
        self.speller = speller
        self._sealed = "reasoning.encrypted_content" in request.include
        self.summarized = block.kind is Kind.REASONING and bool(request.summary)
        if block.kind is Kind.CALL:
            self._callee = request.toolbox.callee(block.name)
            self.type = "custom_tool_call" if self._callee.custom else "function_call"
        else:
            self.type = "reasoning" if block.kind is Kind.REASONING else "message"
        self.id = f"{_ID_PREFIXES[self.type]}_{new_id()}"

    def written(self, status: str) -> Json:
        """The item as far as its block has come."""
        head = {"id": self.id, "type": self.type, "status": status}
        if self.block.kind is Kind.CALL:
            return head | self._call()
        content = [self.part()] if self.block.parts else []
        if self.type == "message":
            return head | {"role": "assistant", "content": content}
        sealed = {"encrypted_content": seal(self.block.text)} if self._sealed and content else {}
        summary = [self.summary_part()] if self.summarized and content else []
        return head | {"summary": summary, "content": content} | sealed

    def part(self) -> Json:
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": self.block.text}
        logprobs = self.speller.objects(self.block.entries)
        return {"type": "output_text", "text": self.block.text, "annotations": [], "logprobs": logprobs}

    def summary_part(self) -> Json:
        return {"type": "summary_text", "text": self.block.text}

    def _call(self) -> Json:
        name, namespace, custom = self._callee
        call = {
            "call_id": self.block.call_id,
            "name": name,
            **({"namespace": namespace} if namespace else {}),
        }
        return call | ({"input": free_text(self.block.text)} if custom else {"arguments": self.block.text})
