"""LoRA adapters with random weights, in peft's format."""

import json

import torch
from safetensors.torch import save_file


def write_adapter(folder, layers=None, seed=0, **config):
    """`layers` has each one's (outputs, inputs) by name. Returns the folder as text."""
    layers = layers or {"model.layers.0.self_attn.q_proj": (8, 8)}
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": targets, **config}
    random = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        for part, shape in (("A", (config["r"], inputs)), ("B", (outputs, config["r"]))):
            tensors[f"base_model.model.{name}.lora_{part}.weight"] = torch.randn(shape, generator=random) / 25
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)
