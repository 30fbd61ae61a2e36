"""Quicker ways to do three things that vLLM's client does for every step or request."""

import asyncio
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
    """pyzmq's asyncio sockets spend several futures and callbacks on a message. This uses plain ones."""

    def __init__(self, client: AsyncMPClient) -> None:
        outputs, inputs = client.resources.output_socket, client.input_socket
        self._outputs, self._inputs = zmq.Socket.shadow(outputs), zmq.Socket.shadow(inputs)
        self._descriptor: int = self._outputs.get(zmq.FD)
        self._waiting: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._wake)
        client.decoder = _Decoder()
        outputs.recv_multipart, inputs.send_multipart = self._receive, self._send
        self._closed = False

    def close(self) -> None:
        """Call before the client closes its sockets, which these only borrow."""
        self._closed = True
        self._loop.remove_reader(self._descriptor)

    async def _receive(self, copy: bool) -> list[zmq.Frame]:
        # The descriptor only says that something changed, and is reset by asking what.
        while self._closed or not self._outputs.get(_EVENTS) & _POLLIN:
            self._waiting = self._loop.create_future()
            await self._waiting
        frames = [self._outputs.recv(_NOBLOCK, False)]
        while frames[-1].more:
            frames.append(self._outputs.recv(_NOBLOCK, False))
        return frames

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
        return memoryview(self.data.data).cast(_FORMATS[self.dtype], self.shape).tolist()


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
