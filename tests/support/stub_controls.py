"""What the stub engine does with an operator's calls, and with the legs of a disaggregated request."""

import threading
from collections import deque

from tests.replay.replay_script import Crash


class StubControls:
    def __init__(self):
        # The latest calls, each a method and its arguments. The heartbeat's are left out.
        self.calls = deque(maxlen=64)
        # The engine's reason for failing a method, by the method's name, or the workers' method's.
        self.refusals = {}
        # While this is clear, a call keeps the engine silent.
        self.may_answer = threading.Event()
        self.may_answer.set()
        # The next call kills the engine.
        self.is_fatal = False
        self.is_paused = False
        self.weight_version = "default"

    def answer(self, method, arguments, abort_all):
        """The call's failure and its result."""
        if method == "is_scheduler_paused":
            return None, self.is_paused
        self.calls.append((method, *arguments))
        self.may_answer.wait()
        if self.is_fatal:
            raise Crash({"by": "kill"})
        if method == "collective_rpc":
            method = arguments[0]
        if method in self.refusals:
            return self.refusals[method], None
        if method == "set_weight_version":
            (self.weight_version,) = arguments
        if method in ("pause_generation", "sleep"):
            self.is_paused = True
            if "abort" in arguments:
                abort_all()
        if method == "resume_scheduler" or (method == "wake_up" and arguments[0] != ["weights"]):
            self.is_paused = False
        results = {
            "is_sleeping": self.is_paused,
            "wake_up": not self.is_paused,
            "get_weight_version": self.weight_version,
        }
        return None, results.get(method, True)


def next_leg(request):
    """What `NixlConnector` returns for a request that has finished."""
    if not (request.kv_transfer_params or {}).get("do_remote_decode"):
        return None
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [[1, 2]],
        "remote_engine_id": "stub",
        "remote_request_id": request.request_id,
        "remote_host": "localhost",
        "remote_port": 5600,
        "tp_size": 1,
        "remote_prefill_cached_tokens": 7,
    }
