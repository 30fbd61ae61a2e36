"""Work for the sandbox's tests. The sandbox imports this module."""

import ctypes
import json
import os
import re
import resource
import signal
import sys
import time


class Jobs:
    def __init__(self, greeting):
        self._greeting = greeting

    def greet(self, name):
        return f"{self._greeting}, {name}", {"torch", "vllm"} & {
            k for k, module in sys.modules.items() if module
        }

    def crash(self):
        os.write(2, b"secret")
        ctypes.string_at(0)

    def abort(self):
        os.abort()

    def overflow_the_stack(self):
        sys.setrecursionlimit(10**8)
        json.loads("[" * 10**6)

    def use_up_cpu_time(self):
        resource.setrlimit(resource.RLIMIT_CPU, (0, 1))
        re.match("(a+)+b", "a" * 99)

    def be_killed(self):
        signal.raise_signal(signal.SIGKILL)

    def hoard(self):
        return len(bytes(2**29))

    def spin(self, pid_file):
        """Within one call of native code, which holds the GIL."""
        pid_file.write_text(str(os.getpid()))
        re.match("(a+)+b", "a" * 99)

    def fail(self, text):
        raise KeyError(text)

    def sleep(self):
        time.sleep(600)


class Unforkable:
    """Makes the fork server's `fork` fail, as at a limit on processes."""

    def __init__(self):
        def fork():
            raise BlockingIOError

        os.fork = fork
