"""API keys: where they come from, and which one a client holds."""

from app.keys.key import ANONYMOUS, Key, Keys, find_key
from app.keys.roster import SPARE_KEYS, KeyRegistry, load_keys

__all__ = ["ANONYMOUS", "SPARE_KEYS", "Key", "KeyRegistry", "Keys", "find_key", "load_keys"]
