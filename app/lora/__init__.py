"""The LoRA adapters that a server offers. All its front-ends share them, and they outlive the engine."""
