"""The ways in which the servers are started. A run has a phase for each, as only three fit at once."""

from dataclasses import dataclass

from tests.support.templates import SMOLLM3, SMOLVLM


@dataclass(frozen=True)
class Setup:
    name: str
    model: str = SMOLLM3
    # Prefrontal gets a SQLite file. The peers keep their responses in memory.
    has_store: bool = False
    # How the engine's process is started. A GPU's is spawned, and a fork is quicker.
    start_method: str = "fork"
    # Whether each server has the machine to itself.
    is_alone: bool = False
    # The servers that refuse to start in this way.
    refused_by: tuple[str, ...] = ()


DEFAULT = Setup("with the defaults")
STORE = Setup("with a store", has_store=True, refused_by=("vllm-rs",))
VISION = Setup("with a model that sees", model=SMOLVLM, refused_by=("vllm-rs",))
# PSS shares a page out among all processes that map it, so another server would lower the figure.
ALONE = Setup("alone, with a spawned engine", start_method="spawn", is_alone=True)
