"""Work for the sandbox's tests. The sandbox imports this module."""

import ctypes
import os
import re
import sys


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

    def hoard(self):
        return len(bytes(2**29))

    def spin(self, pid_file):
        """Within one call of native code, which holds the GIL."""
        pid_file.write_text(str(os.getpid()))
        re.match("(a+)+b", "a" * 99)

    def fail(self, text):
        raise KeyError(text)
