"""Takes the engine through a trainer's update of its weights, and keeps `WeightState` true meanwhile.

vLLM leaves it to the trainer to keep the model from running during an update, and to empty the caches after
it. Here an engine that the trainer has not paused is paused for it, with its requests kept and its caches
emptied. The workers begin the update only with its first tensors, since beginning may already spoil the
weights: so an update that is refused from the start leaves the server serving.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from vllm.config import VllmConfig
from vllm.entrypoints.rl.online.metrics import Operation, weight_operation_metrics

from app.engine.client.weight_checks import UpdateChecks
from app.engine.controls import Activity, Controls, EngineMode
from app.engine.weight_state import DEFAULT_VERSION, Fault, UpdateStage
from app.errors import ApiError, CallRefused
from app.json_types import JsonObject
from app.logs import logger
from app.work import in_thread

# Its updates are differences, which don't restore weights that are wrong.
_PATCHING_BACKEND = "sparse_nccl"
# It has no connection to the trainer that a restart would break.
_UNCONNECTED_BACKEND = "ipc"
# Its updates are numbered files.
_FILE_BACKEND = "sparse_disk"


class WeightUpdates:
    """A trainer's calls to one launch of the engine. Each may come through any front-end."""

    def __init__(self, config: VllmConfig, controls: Controls, mode: EngineMode, front_end: int) -> None:
        self._config = config
        self._controls = controls
        self._mode = mode
        self._state = mode.weights
        self._shared = mode.weights.shared
        self._front_end = front_end
        self._checks = UpdateChecks(config)

    async def join_trainer(self, init_info: JsonObject) -> None:
        """Have the workers connect to a trainer. This returns when the trainer has joined them."""
        backend = self._require_backend()
        await in_thread(self._checks.check_init, init_info)
        async with self._operation("init"):
            await self._abandon()
            self._shared.has_trainer = False  # The workers let go of the last one first.
            await self._on_workers("init_weight_transfer_engine", init_info=init_info)
            self._shared.has_trainer = True
            if backend == _FILE_BACKEND:
                self._shared.patch_folder = init_info["patch_dir"].encode()
                self._shared.patch_version = init_info.get("base_version", 0)

    async def leave_trainer(self) -> None:
        self._require_backend()
        async with self._operation("shutdown"):
            if self._state.is_writing:
                raise _out_of_order("An update is under way. Call /finish_weight_update first.")
            self._shared.has_trainer, self._shared.stage = False, UpdateStage.NONE
            await self._on_workers("shutdown_weight_transfer_engine")

    async def start(self, *, for_draft: bool) -> None:
        """Open an update. One that a trainer has left open counts as failed."""
        backend = self._require_backend()
        if for_draft and not self._config.speculative_config:
            raise ApiError("This server has no draft model.")
        async with self._operation("start_draft" if for_draft else "start"):
            if not self._shared.has_trainer and backend != _UNCONNECTED_BACKEND:
                raise _out_of_order(
                    "The engine is connected to no trainer, as after any start or restart. "
                    "Call /init_weight_transfer_engine first."
                )
            self._require_memory()
            await self._abandon()
            shared = self._shared
            shared.stage, shared.is_for_draft = UpdateStage.ANNOUNCED, for_draft
            shared.values_received, shared.was_last_call_refused = 0, False

    async def receive(self, update_info: JsonObject | list[JsonObject]) -> None:
        """Have the workers receive the tensors that `update_info` lists. This returns when they have."""
        backend, shared = self._require_backend(), self._shared
        infos = update_info if isinstance(update_info, list) else [update_info]
        async with self._operation("update"):
            self._require_open_update()
            shared.was_last_call_refused = True
            try:
                values = await in_thread(self._checks.check_update, update_info, shared.is_for_draft)
                patches = [each["version"] for each in infos] if backend == _FILE_BACKEND else []
                for patch in set(patches):
                    folder = shared.patch_folder.decode()
                    await in_thread(self._checks.check_patches, folder, shared.patch_version, patch)
                self._require_memory()
            except ApiError as error:  # A trainer that is broadcasting may never read the answer.
                logger.warning("An update of the weights was refused: %s", error.message)
                raise
            shared.was_last_call_refused = False
            async with self._writing():
                if not self._state.is_writing:
                    await self._hold_requests(changes_weights=not shared.is_for_draft)
                    await self._on_workers(f"start_{'draft_' * shared.is_for_draft}weight_update")
                shared.values_received += values
                if not shared.is_for_draft:
                    shared.largest_update = max(shared.largest_update, shared.values_received)
                await self._on_workers("update_weights", update_info=update_info)
                shared.patch_version = max(patches, default=0)

    async def finish(self, version: str | None) -> None:
        """Close the update, and serve from its weights. Raises a 400 if it was not a whole one."""
        self._require_backend()
        async with self._operation("finish"):
            self._require_open_update()
            if not self._state.is_writing:
                self._shared.stage = UpdateStage.NONE
                if self._shared.was_last_call_refused or self._state.fault:
                    raise _failed("No tensor was received, so the weights are as they were.", 400)
                await self._set_version(version)
                return
            async with self._writing(status=400):
                await self._on_workers("finish_weight_update")
                await self._check_whole()
                await self._set_version(version)
                await self._release_requests()

    async def reload(self, path: str | None) -> None:
        """Load the weights from a folder or, without one, from where they were last read."""
        if path is not None:
            await in_thread(self._checks.check_folder, path)
        async with self._operation("update"):
            self._require_memory()
            await self._abandon()
            self._shared.is_for_draft = False
            async with self._writing():
                # A new engine would read the same files, unless the weights have come from elsewhere.
                await self._hold_requests(changes_weights=path is not None or bool(self._state.identity))
                await self._on_workers("reload_weights", weights_path=path)
                await self._set_version(DEFAULT_VERSION if self._state.identity else None)
                await self._release_requests()

    async def version(self) -> str:
        return str((await self._controls.call("get_weight_version"))[0])

    async def set_version(self, version: str) -> None:
        """Name the weights as they are. Wrong ones get no name."""
        async with self._state.turn(self._front_end):
            if self._state.fault:
                raise self._state.error(status=409)
            await self._set_version(version)

    async def restore_version(self) -> None:
        """Tell a new engine the version, if the checkpoint's own weights have been given one."""
        if self._state.version != DEFAULT_VERSION:
            await self._set_version(self._state.version)

    async def checksums(self) -> dict[str, str]:
        """A digest of each tensor of each worker."""
        async with self._state.turn(self._front_end):
            self._require_memory()
            engines = await self._controls.call("compute_weight_checksums")
        return {name: digest for workers in engines for each in workers for name, digest in each.items()}

    async def zero(self) -> None:
        """Overwrite the weights with zeros, so that a trainer can see whether an update writes them all."""
        async with self._state.turn(self._front_end):
            self._require_memory()
            await self._abandon()
            self._state.note_fault(Fault.DISCARDED)
            logger.warning(self._state.error().message)
            await self._controls.fail_requests()
            await self._on_workers("reset_weights")

    @contextlib.asynccontextmanager
    async def _operation(self, name: Operation) -> AsyncIterator[None]:
        with weight_operation_metrics().record(name):
            async with self._state.turn(self._front_end):
                self._controls.check_open()
                yield

    @contextlib.asynccontextmanager
    async def _writing(self, status: int = 500) -> AsyncIterator[None]:
        """Count the weights as wrong if the block fails. `status` is for a refusal by the workers."""
        try:
            yield
        except BaseException as error:
            self._controls.check_open()  # The state of a lost engine's weights is settled with its loss.
            self._note_incomplete()
            if isinstance(error, ApiError):
                logger.error("The update failed: %s", error.message)
            # An engine that doesn't answer is restarted, which ends its requests too.
            if isinstance(error, CallRefused):
                await self._controls.fail_requests()
                if self._config.parallel_config.world_size_across_dp > 1:
                    await self._close_in_workers()  # Only those that failed have closed it.
                raise _failed(f"{error.message} {self._state.error().message}", status) from None
            raise

    async def _hold_requests(self, *, changes_weights: bool) -> None:
        self._controls.check_open()
        self._shared.stage = UpdateStage.WRITING
        if self._mode.activity is Activity.RUNNING:
            await self._controls.call("pause_generation", "keep", True)
        elif self._state.fault and self._mode.activity is not Activity.ASLEEP:
            await self._controls.reset_stopped_caches()  # Nothing of wrong weights is worth keeping.
        if changes_weights:
            self._controls.check_open()
            self._state.note_change()

    async def _release_requests(self) -> None:
        shared, had_fault = self._shared, self._state.fault
        self._controls.check_open()
        if shared.is_for_draft:
            shared.is_draft_incomplete = False
        else:
            shared.fault = Fault.NONE
        shared.stage = UpdateStage.NONE
        if self._state.fault:
            return
        if had_fault:
            self._mode.note_resumed()
        if self._mode.activity is Activity.RUNNING:
            await self._controls.call("resume_scheduler")
        logger.info("The weights are updated, to the version %r", self._state.version)

    async def _check_whole(self) -> None:
        """Raise unless the update that the workers have taken can be trusted.

        They check that it was whole only where they reload directly, and not under LoRA, for one. Then wrong
        weights are still not mended by less than an earlier update had.
        """
        shared = self._shared
        if shared.was_last_call_refused:
            raise CallRefused("The update's last tensors were refused.")
        if not shared.fault or shared.is_for_draft:
            return
        if self._require_backend() == _PATCHING_BACKEND:
            raise CallRefused("Patches can't restore the weights. Reload them from a folder.")
        needed = min(shared.largest_update, await in_thread(self._checks.values_in_model))
        if shared.values_received < needed:
            raise CallRefused(f"The update had {shared.values_received} values, and {needed} are needed.")

    async def _abandon(self) -> None:
        """Close an update that its trainer has left open."""
        if self._state.is_writing:
            self._note_incomplete()
            await self._controls.fail_requests()
            await self._close_in_workers()
        self._shared.stage = UpdateStage.NONE

    async def _close_in_workers(self) -> None:
        """End a failed update in the workers, which would refuse to start the next."""
        with contextlib.suppress(CallRefused):
            await self._on_workers("finish_weight_update")

    def _note_incomplete(self) -> None:
        self._state.note_fault(Fault.DRAFT_INCOMPLETE if self._shared.is_for_draft else Fault.INCOMPLETE)
        self._shared.stage = UpdateStage.NONE

    async def _set_version(self, version: str | None) -> None:
        if version is not None:
            await self._controls.call("set_weight_version", version)
            self._controls.check_open()
            self._shared.version = version.encode()

    async def _on_workers(self, method: str, **arguments: Any) -> None:
        await self._controls.call("collective_rpc", method, None, (), arguments)
        self._controls.check_open()

    def _require_backend(self) -> str:
        if config := self._config.weight_transfer_config:
            return str(config.backend)
        message = "This route needs a server that was started with --weight-transfer-config."
        raise ApiError(message, code="route_off", status=404)

    def _require_open_update(self) -> None:
        if not self._shared.stage:
            why = f" {self._state.error().message}" if self._state.fault else ""
            raise _out_of_order(f"No update is open. Call /start_weight_update first.{why}")

    def _require_memory(self) -> None:
        if "weights" in self._mode.sleeping_tags:
            message = "The weights have no memory while they sleep. Call /wake_up?tags=weights first."
            raise ApiError(message, code="engine_asleep", status=409)


def _out_of_order(message: str) -> ApiError:
    return ApiError(message, code="weight_update_out_of_order", status=409)


def _failed(message: str, status: int) -> ApiError:
    return ApiError(message, code="weight_update_failed", status=status)
