"""Takes three steps of TRL's GRPOTrainer against the CPU executor: with_grpo.py URL MODEL TOP_K"""

import json
import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client
from vllm.utils.network_utils import get_open_port

from app.engine.plugins.cpu.weight_transports import broadcast_tensors, trainer_init

url, name, top_k = sys.argv[1:]

vllm_client.open_trainer_endpoint = trainer_init
vllm_client.packed_nccl_broadcast_producer = broadcast_tensors
# TRL refuses to join from a device that is no GPU.
join = vllm_client.VLLMClient.init_communicator
vllm_client.VLLMClient.init_communicator = lambda client, device: join(client, "cuda")

config = GRPOConfig(
    use_vllm=True,
    vllm_mode="server",
    vllm_server_base_url=url,
    vllm_group_port=get_open_port(),
    use_cpu=True,
    bf16=False,
    max_steps=3,
    learning_rate=0.01,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=8,
    top_k=int(top_k),
    logging_steps=1,
    save_strategy="no",
)
trainer = GRPOTrainer(
    name,
    reward_funcs=lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids],
    args=config,
    train_dataset=Dataset.from_dict({"prompt": ["When is high tide, and when is it low again?"] * 3}),
)
trainer.train()

key, ids = "sampling/sampling_logp_difference/max", torch.arange(70, 110)[None]
first, last = (
    each(ids).logits.log_softmax(-1) for each in (AutoModelForCausalLM.from_pretrained(name), trainer.model)
)
differences = [line[key] for line in trainer.state.log_history if key in line]
print(json.dumps({"differences": differences, "moved": (first - last).abs().max().item()}))
