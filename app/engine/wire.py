"""The engine's messages, in and out, by a shorter way than the one that vLLM's client takes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import zmq
from msgspec import Struct, msgpack
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.serial_utils import MsgpackDecoder

# pyzmq's flags are enums, whose arithmetic runs in Python.
_EVENTS, _POLLIN, _NOBLOCK, _MORE = map(int, (zmq.EVENTS, zmq.POLLIN, zmq.NOBLOCK, zmq.SNDMORE))
_FORMATS: dict[str, Any] = {"<i4": "i", "<i8": "q", "<f4": "f", "<f8": "d"}
_send = zmq.backend.Socket.send


class Wire:
    """Stands in for the client's asyncio sockets and its queue, which spend several futures on a message.

    vLLM's own task still reads each message, for utility replies and data parallelism. When there is no
    more to read, that task goes straight on to `deliver` the steps that it has found.
    """

    def __init__(
        self,
        client: AsyncMPClient,
        deliver: Callable[[list[EngineCoreOutputs]], Awaitable[None]],
        failed: Callable[[Exception], None],
    ) -> None:
        outputs, inputs = client.resources.output_socket, client.input_socket
        self._outputs, self._inputs = zmq.Socket.shadow(outputs), zmq.Socket.shadow(inputs)
        self._deliver = deliver
        self._failed = failed
        self._steps: list[EngineCoreOutputs] = []
        self._waiting: asyncio.Future[None] | None = None
        self._closed = False
        self._descriptor: int = self._outputs.get(zmq.FD)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._wake)
        outputs.recv_multipart, inputs.send_multipart = self._receive, self._send
        client.decoder, client.outputs_queue = _Decoder(), self
        client._ensure_output_queue_task()

    def close(self) -> None:
        """Call before the client closes its sockets, which these only borrow."""
        self._closed = True
        self._loop.remove_reader(self._descriptor)

    def put_nowait(self, step: EngineCoreOutputs | Exception) -> None:
        if isinstance(step, Exception):
            self._failed(step)
        else:
            self._steps.append(step)

    async def _receive(self, copy: bool) -> list[zmq.Frame]:
        while not self._is_readable():
            if self._steps:
                steps, self._steps = self._steps, []
                await self._deliver(steps)
                if self._is_readable():
                    await asyncio.sleep(0)  # Sockets need their turn, however fast the engine is.
                    continue
            self._waiting = self._loop.create_future()
            await self._waiting
        frames = [self._outputs.recv(_NOBLOCK, False)]
        while frames[-1].more:
            frames.append(self._outputs.recv(_NOBLOCK, False))
        return frames

    def _is_readable(self) -> bool:
        # The descriptor only says that something changed, and is reset by asking what.
        return not self._closed and bool(self._outputs.get(_EVENTS) & _POLLIN)

    def _wake(self) -> None:
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)

    async def _send(self, frames: tuple[Any, ...], copy: bool) -> None:
        """vLLM sets no limit on this socket's queue, so a send never has to wait."""
        if self._closed:
            raise ConnectionError("The engine is gone.")
        for frame in frames[:-1]:
            _send(self._inputs, frame, _NOBLOCK | _MORE)
        _send(self._inputs, frames[-1], _NOBLOCK)


class _Array(Struct, array_like=True, gc=False):
    """A small ndarray as vLLM encodes it. Logprobs are only ever turned into lists."""

    dtype: str
    shape: tuple[int, ...]
    data: msgpack.Ext

    def tolist(self) -> list[Any]:
        data = self.data.data
        return memoryview(data).cast(_FORMATS[self.dtype], self.shape).tolist() if data else []


class _Output(EngineCoreOutput):
    new_logprobs: tuple[_Array, _Array, _Array, Any] | None = None


class _Step(EngineCoreOutputs):
    outputs: list[_Output] = []  # noqa: RUF012


class _Decoder(MsgpackDecoder):
    """vLLM's hooks would run six times for each output with logprobs."""

    def __init__(self) -> None:
        super().__init__(EngineCoreOutputs)
        self._decode_inline = msgpack.Decoder(_Step, ext_hook=self.ext_hook, dec_hook=self.dec_hook).decode

    def decode(self, frames: list[zmq.Frame]) -> EngineCoreOutputs:
        # Larger arrays travel in frames of their own.
        return self._decode_inline(frames[0]) if len(frames) == 1 else super().decode(frames)
