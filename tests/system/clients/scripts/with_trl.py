"""Trains with TRL's own clients: with_trl.py URL MODEL sync|async executor|workers [PID ...]

It prints how far the server's logprobs are from those of transformers, for the old and the new weights. The
processes PID, which keep the server from loading, are continued 20 s after the client has begun to wait.
"""

import json
import os
import signal
import sys
import threading
import time
from copy import deepcopy

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM
from trl.generation import vllm_client, weight_transfer
from trl.generation.async_vllm_client import AsyncVLLMClient
from vllm.utils.network_utils import get_open_port

from app.engine.plugins.cpu.weight_transports import broadcast_tensors, trainer_init

url, name, kind, engine, *stopped = sys.argv[1:]
# Over two blocks long, so that the prefix cache has its beginning.
PROMPT = list(range(70, 110))

if engine == "executor":
    for module in (vllm_client, weight_transfer):
        module.open_trainer_endpoint = trainer_init
        module.packed_nccl_broadcast_producer = broadcast_tensors
else:
    from tests.gpu.interpreter import gloo_for_nccl

    gloo_for_nccl.install()

torch.set_grad_enabled(False)
torch.manual_seed(len(kind))
old = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
new = deepcopy(old)
for parameter in new.parameters():
    parameter *= 1 + 0.05 * torch.randn_like(parameter)


def distances():
    """The greatest difference between a sampled token's logprob and each model's."""
    reply = client.generate([PROMPT], n=2, max_tokens=6, generation_kwargs={"seed": 1, "min_tokens": 6})
    found = dict.fromkeys(("old", "new"), 0)
    for tokens, logprobs in zip(reply["completion_ids"], reply["logprobs"], strict=True):
        for label, model in (("old", old), ("new", new)):
            rows = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
            gaps = rows[range(len(tokens)), tokens] - torch.tensor(logprobs)[:, 0]
            found[label] = max(found[label], gaps.abs().max().item())
    return found


for pid in stopped:
    threading.Timer(20, os.kill, [int(pid), signal.SIGCONT]).start()
began = time.monotonic()
client = vllm_client.VLLMClient(url, group_port=get_open_port())
results = {"waited": time.monotonic() - began}
if kind == "sync":
    results["before"] = distances()
    client.init_communicator("cuda")  # TRL refuses other kinds of device, and doesn't use this one.
    client.update_model_params(new)
else:
    PartialState(cpu=True)
    parameters = dict(new.named_parameters())
    shapes = [list(each.shape) for each in parameters.values()]
    listed = {"names": list(parameters), "dtype_names": ["float32"] * len(shapes), "shapes": shapes}
    transfer = weight_transfer.WeightTransferClient(AsyncVLLMClient(url), listed)
    transfer.init_weight_transfer()
    transfer.pause()
    transfer.send_weights(iter(parameters.items()))
    transfer.resume()
results["after"] = distances()
chat = client.chat([[{"role": "user", "content": "Hello!"}]], max_tokens=3)
assert len(chat["completion_ids"][0]) == len(chat["logprobs"][0]) > 0
print(json.dumps(results))
