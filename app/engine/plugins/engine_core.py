"""The one module of ours that vLLM's engine core imports. Importing it installs our parts there."""

from app.engine import patches
from app.engine.plugins import grammar_backend, restore, unapplied_lora

patches.on_grammar_manager(grammar_backend.install)
patches.hide_grammars_in_logs()
patches.allow_aborting_front_ends()
patches.on_new_request(restore.restore_output)
patches.on_added_lora(unapplied_lora.check_workers)
