"""Loads and unloads adapters. One is offered to clients only once the engine has taken it."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from app.engine.engine_request import LoraAdapter, files_in, stamp_of
from app.errors import ApiError, CallRefused, one_line
from app.logs import logger
from app.lora.registry import Registry
from app.lora_module import LoraModule

if TYPE_CHECKING:
    from app.engine.client.checkpoint import Checkpoint, LoraSupport
    from app.engine.client.engine import Engine

NOT_ENABLED = "Adapters need a server that was started with --enable-lora."


class Loader:
    def __init__(self, registry: Registry, checkpoint: "Checkpoint", engine: "Engine") -> None:
        if checkpoint.lora is None:
            raise ApiError(NOT_ENABLED)
        self._registry = registry
        self._support: LoraSupport = checkpoint.lora
        self._base_names = checkpoint.names
        self._engine = engine

    async def load_all(self, modules: Sequence[LoraModule]) -> None:
        """Those of `--lora-modules`. An earlier start of the engine may have got part of the way."""
        for module in modules:
            await self.load(module, may_replace=True, is_first=True)

    async def load(self, module: LoraModule, *, may_replace: bool, is_first: bool = False) -> None:
        """With `may_replace`, requests that have begun keep the old weights."""
        if module.name in self._base_names:
            raise ApiError(f"{module.name!r} is a name of the base model.", param="lora_name")
        if module.name in self._registry.listed() and not may_replace:
            raise _taken(module.name)
        try:
            adapter = await asyncio.to_thread(self._registry.stage, partial(self._fill, module, is_first))
            await self._try_in_engine(adapter)
            if not await asyncio.to_thread(self._registry.add, adapter, may_replace=may_replace):
                raise _taken(module.name)
        finally:
            await asyncio.to_thread(self._registry.sweep)
        logger.info("Loaded the adapter %r from %r", module.name, module.path)

    async def unload(self, name: str) -> None:
        """Requests that have begun go on."""
        if not await asyncio.to_thread(self._registry.remove, name):
            message = f"The lora adapter {name!r} cannot be found."
            raise ApiError(message, param="lora_name", code="model_not_found", status=404)
        await asyncio.to_thread(self._registry.sweep)
        logger.info("Unloaded the adapter %r", name)

    def _fill(self, module: LoraModule, is_first: bool, number: int, own_folder: Path) -> LoraAdapter:
        """Workers read a copy, so the operator may overwrite or remove the files as soon as they are loaded.

        Workers on other machines must read the original.
        """
        is_copied = not self._support.has_remote_workers
        try:
            folder = self._support.locate(module.path)
            files = files_in(folder)
            self._support.check_config(folder)
            if is_copied:
                files = [Path(shutil.copyfile(file, own_folder / file.name)) for file in files]
            stamp = stamp_of(files)
        except FileNotFoundError as error:
            raise _unfit(module.name, module.path, error, status=404) from None
        except Exception as error:  # vLLM reads the configuration without checking its types.
            raise _unfit(module.name, module.path, error) from None
        has_parent = module.base_model_name in self._base_names
        return LoraAdapter(
            name=module.name,
            id=number,
            source=module.path,
            folder=str(own_folder if is_copied else folder),
            stamp=stamp,
            cache_salt="" if is_copied or is_first else repr(stamp),
            parent=str(module.base_model_name) if has_parent else self._base_names[0],
            is_3d=module.is_3d_lora_weight,
            created=int(time.time()),
        )

    async def _try_in_engine(self, adapter: LoraAdapter) -> None:
        """Here a bad adapter fails one call. In a step it would kill the engine."""
        try:
            await self._engine.controls.add_lora(adapter)
        except CallRefused as error:
            with contextlib.suppress(CallRefused):  # A worker may have kept what it then couldn't activate.
                await self._engine.controls.remove_lora(adapter)
            raise _unfit(adapter.name, adapter.source, error) from None


def _taken(name: str) -> ApiError:
    # Operators' controllers look for vLLM's words here: "has already been loaded".
    message = f"The lora adapter {name!r} has already been loaded. Set load_inplace to replace it."
    return ApiError(message, param="lora_name")


def _unfit(name: str, path: str, cause: Exception, status: int = 400) -> ApiError:
    message = f"Can't load the adapter {name!r} from {path!r}: {one_line(cause)[:500].rstrip('.')}."
    return ApiError(message, param="lora_path", code="invalid_adapter", status=status)
