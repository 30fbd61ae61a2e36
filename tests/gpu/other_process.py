"""vLLM picks its platform as it is imported, and Triton its mode. So these tests work in another process."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pkgutil import resolve_name
from unittest import mock


class OtherProcess(ProcessPoolExecutor):
    """Calls the functions of a module that this process must not import. `prepare` runs there first."""

    def __init__(self, module, environment, prepare=None):
        super().__init__(1, get_context("spawn"), initializer=prepare)
        self._module = module
        with mock.patch.dict(os.environ, environment, clear=True):
            self.submit(int)  # This starts it.

    def call(self, function, *arguments, **options):
        return self.submit(_call, f"{self._module}:{function}", arguments, options).result(timeout=1800)


def _call(name, arguments, options):
    return resolve_name(name)(*arguments, **options)
