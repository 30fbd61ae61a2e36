"""A made-up pooling model. It keeps every promise, except as its `quirks` say."""

import struct
from base64 import b64encode


def pool(path, body, quirks):
    if path in ("/score", "/rerank"):
        return _scores(path, body["documents"], quirks)
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    vectors = [_vector(text, len(texts), quirks) for text in texts]
    if body.get("encoding_format") == "base64":
        vectors = [b64encode(struct.pack("<3f", *vector)).decode() for vector in vectors]
    name = "probs" if path == "/classify" else "embedding"
    return {"data": [{"index": index, name: vector} for index, vector in enumerate(vectors)]}


def _vector(text, batch_size, quirks):
    if "nan vectors" in quirks:
        return [float("nan")] * 3 if batch_size == 1 else [0.1, 0.2, len(text)]
    if "one vector for all" in quirks:
        text = ""
    drift = 0.5 if "padding counts" in quirks else 0.001
    return [len(text) % 3 / 3, len(text) % 7 / 7, 0.2 + drift * batch_size]


def _scores(path, documents, quirks):
    best = "film" if "dull" in quirks else "France"
    scores = [0.9 if best in text else 0.1 for text in documents]
    if path == "/score":
        scores = scores[1:] + scores[:1] if "shifts scores" in quirks else scores
        return {"data": [{"index": index, "score": score} for index, score in enumerate(scores)]}
    results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]
    if "unsorted" not in quirks:
        results.sort(key=lambda each: -each["relevance_score"])
    return {"results": results}
