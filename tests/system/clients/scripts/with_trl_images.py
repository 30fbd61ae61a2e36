"""Generates from token ids and an image as TRL does, and prints the result: URL FILE IMAGE_TOKEN IDS"""

import json
import sys
from types import SimpleNamespace

from PIL import Image
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

url, file, image_token, ids = sys.argv[1:]
prompt = json.loads(ids)
client = VLLMClient(base_url=url)
(features,) = client.image_features([[Image.open(file)]])
trainer = SimpleNamespace(model=SimpleNamespace(config=SimpleNamespace(image_token_id=int(image_token))))
features = VLLMGeneration._place_features(trainer, features, prompt)
print(json.dumps(client.generate([prompt], features=[features], temperature=0, max_tokens=8)))
