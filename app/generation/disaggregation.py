"""A generation that is one leg of a request whose prefill and decode run on separate servers."""

from app.engine.engine_request import EngineRequest
from app.engine.kv_transfer import FIELD, KvTransfer, prompt_digest
from app.errors import ApiError
from app.generation.task import Caller, Task
from app.json_types import JsonObject


def check_leg(transfer: KvTransfer, task: Task, caller: Caller, connectors: list[str]) -> None:
    """Refuse `kv_transfer_params` from an untrusted key, or on a request for several sequences.

    The object names hosts that workers will contact, and blocks that may hold anyone's prompt.
    """
    if connectors and not caller.is_trusted_proxy:
        message = f"{FIELD} needs a key that is marked `kv_transfer` in --api-key-file."
        raise ApiError(message, param=FIELD, code="trusted_key_required", status=403)
    transfer.check_for(connectors)
    is_leg = transfer.do_remote_decode or transfer.do_remote_prefill
    if is_leg and task.n * task.prompt_count > 1:
        raise ApiError(f"{FIELD} describes one sequence, so it needs one prompt and n = 1.", param="n")


def is_for_another_prompt(transfer: KvTransfer, request: EngineRequest) -> bool:
    """Whether the prefill leg had another prompt than this decode leg.

    That happens if a template's date turns over between them, or the servers' flags differ. The decoder would
    then answer from a cache that isn't its prompt's, or die of the difference in length.
    """
    if not transfer.do_remote_prefill or transfer.prefrontal_prompt is None:
        return False
    return transfer.prefrontal_prompt != digest_of_prompt(request)


def for_next_leg(from_engine: JsonObject, request: EngineRequest) -> JsonObject:
    """The `kv_transfer_params` of a reply: the engine's, and a digest by which the prompt is checked."""
    if not from_engine.get("do_remote_prefill"):
        return from_engine
    return from_engine | {"prefrontal_prompt": digest_of_prompt(request)}


def digest_of_prompt(request: EngineRequest) -> str:
    """A digest of the tokens, the adapter and the media, which is the same on every server."""
    return prompt_digest(
        request.prompt, request.lora and request.lora.name, [item.hash for item in request.media]
    )
