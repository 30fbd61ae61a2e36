"""Prints peft's greedy tokens for the base model and each adapter. It runs where peft is installed."""

import json
import sys

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

name, prompt, count, *folders = sys.argv[1:]
prompt = torch.tensor([json.loads(prompt)])
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def greedy(model):
    limits = {"min_new_tokens": int(count), "max_new_tokens": int(count)}
    return model.generate(input_ids=prompt, do_sample=False, **limits)[0, prompt.shape[1] :].tolist()


results = [greedy(model)]
for folder in folders:
    adapted = PeftModel.from_pretrained(model, folder)
    results.append(greedy(adapted))
    model = adapted.unload()
print(json.dumps(results))
