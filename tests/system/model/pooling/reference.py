"""A program that prints what sentence-transformers makes of the JSON on its input."""

import json
import sys

from sentence_transformers import CrossEncoder, SentenceTransformer

results = {}
for name, job in json.load(sys.stdin).items():
    if "pairs" in job:
        results[name] = CrossEncoder(name, device="cpu").predict(job["pairs"]).tolist()
    else:
        results[name] = SentenceTransformer(name, device="cpu").encode(job["texts"]).tolist()
json.dump(results, sys.stdout)
