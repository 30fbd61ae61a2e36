"""For each fast path on a request's way, a patch that takes the plain way instead.

The tests use these to show that the two ways agree, and the benchmark to measure what each one gains.
"""

import asyncio
from unittest.mock import patch

from app.store.queries import stored_items
from app.store.queries.stored_context import History


def _write_at_once(writer, frames):
    writer._unsent = frames
    writer.flush()


def _process_every_request(inputs, request, chosen):
    return inputs._process(request, chosen, request.prompt.tolist())


def observe_each(metric, values):
    for value in values:
        type(metric).observe(metric, value)


def run_through_sqlalchemy(prepared, connection, values):
    result = connection.execute(prepared.statement, dict(values))
    return result.all() if result.returns_rows else []


def _walk_whole_history(tx, last_item, max_items, recent):
    return None, History(), stored_items.walk_history(tx, last_item, max_items)


class _QueueReader:
    """Takes the steps from vLLM's client in the way that it offers."""

    def __init__(self, client, deliver, on_failure):
        self.close = asyncio.create_task(self._read(client, deliver, on_failure)).cancel

    async def drain(self):
        """What is left in the queue is lost with the engine."""

    async def _read(self, client, deliver, on_failure):
        try:
            while True:
                await deliver([await client.get_output_async()])
        except Exception as error:
            on_failure(error)


_REPLACEMENTS = {
    "socket writer": ("app.api.http.frame_writers.socket_of", lambda scope: None),
    "batched writes": ("app.api.http.frame_writers.SocketWriter.write", _write_at_once),
    "direct routing": ("app.api.http.routing.DirectRouting._route_for", lambda self, scope: None),
    "prebuilt events": ("app.api.chat.encoder.ChatEncoder._prebuild", lambda *_: None),
    "pass-through": ("app.generation.delta_builder.DeltaBuilder.pass_through", lambda *_: None),
    "resent bodies": ("app.api.fields.parsing._parse_new_parts", lambda *_: None),
    "inline planning": ("app.generation.preparing._plan_inline", lambda planner: None),
    "prototypes": ("app.engine.client.inputs.Inputs._prototype", _process_every_request),
    "batched metrics": ("app.engine.client.stats.Stats._flush_soon", lambda stats: stats.flush()),
    "shared gaps": ("app.engine.client.stats.observe_all", observe_each),
    # This one takes effect when the front-end next joins an engine.
    "zmq": ("app.engine.client.engine.ZmqFastPath", _QueueReader),
}
FAST_PATHS = list(_REPLACEMENTS)

# These have their comparisons elsewhere: in `tests/parsers`, since splits change how arguments are cut into
# deltas, and in `tests/store` and `tests/media`, whose servers they need.
_REPLACEMENTS |= {
    "splits": ("parsers.machine.lexer._Shortcuts.split", lambda *_: None),
    "prepared statements": ("app.store.database.sql_backend.Prepared.run", run_through_sqlalchemy),
    "recent histories": ("app.store.queries.stored_context._find_history", _walk_whole_history),
}


def without(fast_path):
    """A context manager."""
    return patch(*_REPLACEMENTS[fast_path])
