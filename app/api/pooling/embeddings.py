"""`/v1/embeddings`: OpenAI's route, with vLLM's additions."""

import json
import sys
from base64 import b64encode
from dataclasses import replace
from typing import Literal

from fastapi import Request, Response
from pydantic import Field

from app.api.http.body import read_body, work_on_body
from app.api.http.openapi import describe
from app.api.http.reply_schemas import EmbeddingList
from app.api.http.routing import direct_router
from app.api.pooling.pooling_request import InputRequest
from app.api.pooling.response import Pooled, PoolingResponse
from app.api.replies.large_json import LargeJsonResponse
from app.engine.engine_request import Vector
from app.errors import ApiError
from app.json_types import JsonObject
from app.pooling.pooling_prompts import PoolingTask

router = direct_router("Pooling")

_TORCH_NAMES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class EmbeddingRequest(InputRequest):
    dimensions: int | None = Field(None, ge=1, le=2**31, description="For a Matryoshka model.")
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    endianness: Literal["native", "big", "little"] = "native"

    def task(self) -> PoolingTask:
        if self.encoding_format == "float" and self.embed_dtype != "float32":
            raise ApiError("embed_dtype needs an encoding_format of base64 or bytes.", param="embed_dtype")
        task = self.input_task("/v1/embeddings")
        task.pooling = replace(task.pooling, dimensions=self.dimensions)
        return task

    def reply(self, pooled: Pooled) -> Response:
        if self.encoding_format in ("bytes", "bytes_only"):
            return self._binary_reply(pooled)
        data: list[JsonObject] = [
            {"index": index, "object": "embedding", "embedding": self._in_json(vector)}
            for index, vector in enumerate(pooled.vectors)
        ]
        return LargeJsonResponse(pooled.envelope("embd", data))

    def _in_json(self, vector: Vector) -> Vector | str:
        return vector if self.encoding_format == "float" else b64encode(self._packed(vector)).decode()

    def _binary_reply(self, pooled: Pooled) -> Response:
        packed = list(map(self._packed, pooled.vectors))
        response = Response(b"".join(packed), media_type="application/octet-stream")
        if self.encoding_format == "bytes":
            size = len(packed[0])
            layout = {"embed_dtype": self.embed_dtype, "endianness": self.endianness}
            data: list[JsonObject] = [
                {"index": at, **layout, "start": at * size, "end": (at + 1) * size, "shape": vector.shape}
                for at, vector in enumerate(pooled.vectors)
            ]
            # This encoder escapes all that a header can't hold.
            response.headers["metadata"] = json.dumps(pooled.envelope("embd", data))
        return response

    def _packed(self, vector: Vector) -> bytes:
        values = vector
        if self.embed_dtype != "float32":
            import torch  # numpy lacks most of these types. The port opens long before PyTorch is loaded.

            dtype = getattr(torch, _TORCH_NAMES.get(self.embed_dtype, self.embed_dtype))
            values = torch.tensor(vector).to(dtype).view(torch.uint8).numpy().view(f"u{dtype.itemsize}")
        if self.endianness not in ("native", sys.byteorder):
            values = values.byteswap()
        return values.tobytes()


@router.post("/v1/embeddings", **describe(EmbeddingRequest, EmbeddingList))
async def create_embeddings(request: Request) -> Response:
    """An embedding for each input."""
    body = await read_body(request, EmbeddingRequest)
    return PoolingResponse(request, body, await work_on_body(request, body.task), body.reply)
