"""Questions for `/v1/decisions`, and scripts for the stub engine to answer them."""

import math

from tests.support.replay import say

DECISIONS = "/v1/decisions"


def predicate(instructions="Is it wet?", **fields):
    return {"type": "predicate", "instructions": instructions, **fields}


def choice(*values, instructions="Which?", **fields):
    return {
        "type": "choice",
        "instructions": instructions,
        "choices": [{"value": v} for v in values],
        **fields,
    }


def score(*labels, instructions="How much?", **fields):
    return {"type": "score", "instructions": instructions, "levels": [{"label": v} for v in labels], **fields}


def answering(server, probabilities, before=(), **script):
    """The script of a model that writes the pieces `before`, and then the likeliest of these tokens."""
    encode = server.core.model.prompts.encode_markup
    scores = {}
    for text, probability in probabilities.items():
        (token,) = encode(text)
        scores[token] = math.log(probability)
    ids = [token for piece in before for token in encode(piece)] + [max(scores, key=scores.get)]
    return say(ids=ids, scores=scores, **script)


def prompts_of(server):
    """The text of each prompt that the stub engine has got."""
    return [server.core.model.decode(each.prompt_token_ids) for each in server.core.stub.received]
