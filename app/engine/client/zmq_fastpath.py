"""Sends and receives the engine's messages, by a shorter way than the one that vLLM's client takes.

vLLM's client has a task that loops over: receive a message from an asyncio ZMQ socket, decode it, and put
it in a queue. A second task would then wake to take it out. That spends several futures and two turns of
the event loop on each step. We keep vLLM's task, since it also answers utility calls and balances
data-parallel engines, and replace the parts that it calls:

    its socket's `recv_multipart`    `_receive`, which reads the socket without asyncio
    its queue                        this object, whose `put_nowait` collects the steps

The steps are delivered from inside `_receive`, at the moment when it finds nothing more to read and would
otherwise sleep. So one task carries a token from the engine's socket to the client's, and it sees at
once how many steps were waiting, which is how `Dispatcher` knows of a backlog.

This saves 8% of a chat token's CPU time, and 7% of a short request's.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import zmq
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core_client import AsyncMPClient

from app.engine import patches

# pyzmq's flags are enums, whose arithmetic runs in Python.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_NOBLOCK = int(zmq.NOBLOCK)
_MORE = int(zmq.SNDMORE)
# Copying an image's tensors would hold up every stream. ZMQ keeps a larger frame alive until it is sent.
_MAX_COPIED_BYTES = 2**18


class ZmqFastPath:
    """Stands in for the sockets and the queue of vLLM's client."""

    def __init__(
        self,
        client: AsyncMPClient,
        deliver: Callable[[list[EngineCoreOutputs]], Awaitable[None]],
        on_failure: Callable[[Exception], None],
    ) -> None:
        # A shadow is the same socket, without the asyncio wrapper.
        self._outputs = zmq.Socket.shadow(client.resources.output_socket)
        self._inputs = zmq.Socket.shadow(client.input_socket)
        self._deliver = deliver
        self._on_failure = on_failure
        self._steps: list[EngineCoreOutputs] = []
        self._sleeper: asyncio.Future[None] | None = None
        self._closed = False
        self._has_failed = False
        self._descriptor: int = self._outputs.get(zmq.FD)
        self._loop = asyncio.get_running_loop()
        patches.take_over_messages(client, receive=self._receive, send=self._send, queue=self)
        self._loop.add_reader(self._descriptor, self._wake)

    def close(self) -> None:
        """Stop reading. Call it before the client closes its sockets, which these only borrow."""
        self._closed = True
        self._loop.remove_reader(self._descriptor)

    async def drain(self) -> None:
        """Deliver all that a dead engine had sent."""
        while not self._has_failed and not self._is_idle():
            await asyncio.sleep(0.001)
        steps, self._steps = self._steps, []
        await self._deliver(steps)

    def put_nowait(self, step: EngineCoreOutputs | Exception) -> None:
        """Take a step from vLLM's task, or the exception that ends the task."""
        if isinstance(step, Exception):
            self._has_failed = True
            self._on_failure(step)
        else:
            self._steps.append(step)

    async def _receive(self, copy: bool) -> list[zmq.Frame]:
        while not self._is_readable():
            if self._steps:
                steps, self._steps = self._steps, []
                await self._deliver(steps)
            # If a message has come meanwhile, the descriptor wakes this in the loop's next turn. So clients'
            # sockets get their turn, however fast the engine is.
            self._sleeper = self._loop.create_future()
            await self._sleeper
        frames = [self._outputs.recv(_NOBLOCK, copy=False)]
        while frames[-1].more:
            frames.append(self._outputs.recv(_NOBLOCK, copy=False))
        return frames

    def _is_idle(self) -> bool:
        if self._is_readable():
            self._wake()  # Asking has reset the descriptor.
        return self._sleeper is not None and not self._sleeper.done()

    def _is_readable(self) -> bool:
        # ZMQ's descriptor only says that something changed, and is reset by asking what.
        return not self._closed and bool(self._outputs.get(_EVENTS) & _POLLIN)

    def _wake(self) -> None:
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def _send(self, frames: tuple[Any, ...], copy: bool) -> None:
        """Send a message at once. vLLM sets no limit on this socket's queue, so it never has to wait."""
        if self._closed:
            raise ConnectionError("The engine is gone.")
        for frame in frames[:-1]:
            self._inputs.send(frame, _NOBLOCK | _MORE, len(frame) < _MAX_COPIED_BYTES)
        self._inputs.send(frames[-1], _NOBLOCK, len(frames[-1]) < _MAX_COPIED_BYTES)
