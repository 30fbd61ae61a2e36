"""`kv_transfer_params`: how a prompt that one server has prefilled reaches another that decodes.

A proxy sends each request twice. The prefill leg has `do_remote_decode`, and its reply holds an object that
says where the prompt's KV blocks are. The decode leg carries that object, which has `do_remote_prefill`.
The connector reads it inside the scheduler's loop, where a missing or mistyped field kills the engine.
"""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Annotated, Any, Self

from msgspec import msgpack
from pydantic import BaseModel, ConfigDict, Field, model_validator

from app.errors import ApiError
from app.json_types import JsonObject

FIELD = "kv_transfer_params"
_MAX_BYTES = 2**20

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Size = Annotated[int, Field(ge=1, le=2**16)]
_Name = Annotated[str, Field(min_length=1, max_length=1024)]
# Each member takes a byte at least, so these lengths refuse nothing that would fit.
_Blocks = Annotated[list[_Count], Field(max_length=_MAX_BYTES, fail_fast=True)]
_Groups = Annotated[list[_Blocks], Field(max_length=_MAX_BYTES, fail_fast=True)]

# `prompt_features` are the media that go with `prompt_token_ids`. A prompt with media is always made anew.
_NOT_FOR_ENGINE = {"prefrontal_prompt", "prompt_token_ids", "prompt_features"}
_PEER = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port")
# What each connector needs to reach a peer's blocks, by the start of its name. The first match holds.
_NEEDED = {"NixlPush": (*_PEER, "tp_size"), "Nixl": (*_PEER, "remote_block_ids")}


class KvTransfer(BaseModel):
    """The fields that vLLM's connectors share. A connector's own pass through as they are."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: _Name | None = None
    remote_request_id: _Name | None = None
    remote_host: _Name | None = None
    remote_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    # A list for each group of layers. Connectors that know only one group use a flat list.
    remote_block_ids: _Groups | _Blocks | None = None
    remote_block_size: _Size | None = None
    remote_num_tokens: _Count | None = None
    remote_prefill_cached_tokens: _Count | None = None
    remote_blocks_expiry_time: float | None = None
    remote_lease_extension: float | None = None
    remote_registration_generation: _Count | None = None
    transfer_mode: _Name | None = None
    # Connectors take 1 for a size that is left out, and fail on one that is null.
    tp_size: _Size = 1
    pp_size: _Size = 1
    dcp_size: _Size = 1
    # The prompt as the prefill leg had it, which spares the decode leg its tokenizing. No connector reads it.
    prompt_token_ids: Annotated[_Blocks, Field(min_length=1)] | None = None
    # Ours: the `prompt_digest` of the prefill leg.
    prefrontal_prompt: _Name | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.do_remote_decode and self.do_remote_prefill:
            raise ValueError("Only one of do_remote_decode and do_remote_prefill can be true")
        if any(name.startswith("_") for name in self.model_extra or ()):
            raise ValueError("Names that begin with _ are the engine's own")
        try:
            size = len(msgpack.encode(self.for_engine()))
        except OverflowError:
            raise ValueError("Whole numbers must fit in 64 bits") from None
        if size > _MAX_BYTES:
            raise ValueError(f"The limit is {_MAX_BYTES} bytes")
        return self

    @property
    def reads_remote_blocks(self) -> bool:
        """Whether this leg reads a peer's blocks. A prefill leg does if the decoder returns past turns."""
        return bool(self.do_remote_prefill or self.remote_block_ids)

    def for_engine(self) -> JsonObject:
        return self.model_dump(exclude_unset=True, exclude=_NOT_FOR_ENGINE)

    def check_for(self, connectors: Sequence[str]) -> None:
        """Raise a 400 unless the object has all that these connectors need."""
        if not connectors:
            raise ApiError(f"{FIELD} needs a server that was started with --kv-transfer-config.", param=FIELD)
        if not self.reads_remote_blocks:
            return
        given = self.for_engine()
        for connector in connectors:
            needed = next((names for start, names in _NEEDED.items() if connector.startswith(start)), ())
            if missing := [name for name in needed if not given.get(name)]:
                message = f"{FIELD} lacks {', '.join(missing)}. Send the object of the prefill reply whole."
                raise ApiError(message, param=FIELD)
            if "remote_block_ids" in needed and not isinstance(given["remote_block_ids"][0], list):
                raise ApiError("remote_block_ids must have a list for each group of layers.", param=FIELD)


def prompt_digest(tokens: "array[int]", *others: object) -> str:
    """A hash of all that a prompt's KV blocks depend on. `others` must be written alike on both servers."""
    return hashlib.sha256(tokens.tobytes() + repr(others).encode()).hexdigest()[:32]


def connector_names(config: Any) -> list[str]:
    """The connectors in vLLM's `KVTransferConfig`, if any, with the members of a `MultiConnector`."""
    if config is None or not config.kv_connector:
        return []
    members = config.kv_connector_extra_config.get("connectors", ())
    return [config.kv_connector, *(member["kv_connector"] for member in members)]
