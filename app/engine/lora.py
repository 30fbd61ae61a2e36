"""A LoRA adapter, as a request names it to the engine."""

from dataclasses import dataclass
from pathlib import Path

from app.errors import ApiError

CONFIG_FILE = "adapter_config.json"
# In the order in which vLLM looks for them.
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")

# The size and the time of change of each of an adapter's files.
Stamp = list[tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class LoraAdapter:
    name: str
    # Workers know an adapter by this alone, so no two ever get the same.
    id: int
    # The folder or the repository that the operator named.
    source: str
    # Where workers read it. The prefix cache keeps adapters apart by their name and this.
    folder: str
    stamp: Stamp
    # Keeps its prefix-cache entries apart, where other weights may have had the same name and folder.
    cache_salt: str = ""
    # Which of the base model's names /v1/models gives as its parent.
    parent: str
    # Whether its experts' weights are fused into one tensor for each layer.
    is_3d: bool
    created: int

    def check_files(self) -> None:
        """A worker that has evicted an adapter reads it again inside a step, where an error is fatal."""
        try:
            is_intact = stamp_of(files_in(Path(self.folder))) == self.stamp
        except OSError:
            is_intact = False
        if not is_intact:
            message = f"The files of the adapter {self.name!r} are gone or have changed. Load it again."
            raise ApiError(message, param="model", code="model_not_found", status=404)


def files_in(folder: Path) -> list[Path]:
    """The two files of an adapter that vLLM reads. Raises `FileNotFoundError` if either is missing."""
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"it has no {CONFIG_FILE}")
    for name in WEIGHTS_FILES:
        if (folder / name).is_file():
            return [folder / CONFIG_FILE, folder / name]
    raise FileNotFoundError(f"it has no {WEIGHTS_FILES[0]}")


def stamp_of(files: list[Path]) -> Stamp:
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
