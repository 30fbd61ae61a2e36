"""The `prefrontal` command, with fast paths that can be turned off while it runs.

On SIGUSR1 it turns off the fast path that is named in the file `$SWITCH_FILE`, and all others on.
"""

import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from app.cli import main
from tests.support.plain_paths import without

_patches = ExitStack()


def _switch(*_):
    _patches.close()
    if fast_path := Path(os.environ["SWITCH_FILE"]).read_text():
        _patches.enter_context(without(fast_path))


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _switch)
    sys.exit(main())
