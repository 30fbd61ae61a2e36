"""The stub engine's pooling model. A vector depends on the prompt's tokens alone, and three words act:

crash   the engine dies
wait    the sequence stays in the engine until it is aborted
nan     the vector is not finite
"""

import numpy as np
import torch

from tests.replay.replay_script import Crash


def vector_for(tokens, size):
    """Prompts that share tokens have vectors that point alike."""
    return sum(np.random.default_rng(token).standard_normal(size, np.float32) for token in tokens)


class StubPooler:
    def __init__(self, model_config, tokenizer):
        self._config = model_config
        self._crash, self._wait, self._nan = tokenizer.convert_tokens_to_ids(["crash", "wait", "nan"])
        is_classifier = model_config.score_type == "cross-encoder"
        self.tasks = ["classify", "token_classify"] if is_classifier else ["embed", "token_embed"]

    def holds(self, request):
        return self._wait in list(request.prompt_token_ids)

    def pool(self, request):
        params, tokens = request.pooling_params, list(request.prompt_token_ids)
        if self._crash in tokens or params.task not in self.tasks:
            raise Crash({"by": "raise"})
        size = self._config.hf_config.num_labels
        if params.task == "embed":
            size = params.dimensions or self._config.embedding_size
        return torch.tensor(vector_for(tokens, size)) * (torch.nan if self._nan in tokens else 1)
