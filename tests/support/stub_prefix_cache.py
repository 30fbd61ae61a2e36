"""vLLM's own manager of KV blocks, with no memory behind it, for a stub engine whose cache hits matter.

It is that of a model with full attention. A sequence takes its blocks when it ends, so the hits are those of
the real engine only where each sequence ends before the next begins.
"""

import torch
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup

BLOCK_SIZE = 16


class StubPrefixCache:
    """It holds `tokens`, and then evicts the blocks that were used least recently."""

    def __init__(self, tokens, max_model_len):
        spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32)
        group = KVCacheGroup.from_layers({"layers.0": FullAttentionManager.layer_config(spec)})
        config = KVCacheConfig(num_blocks=tokens // BLOCK_SIZE, kv_cache_tensors=[], kv_cache_groups=[group])
        self._manager = KVCacheManager(config, max_model_len, BLOCK_SIZE, BLOCK_SIZE)
        init_none_hash(sha256)
        # For vLLM's `Request`, which then hashes its prompt and its output.
        self.block_hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
        # The totals of the sequences that have ended.
        self.prompt_tokens = 0
        self.cached_tokens = 0

    @property
    def share(self):
        """The share of prompt tokens that it has served."""
        return self.cached_tokens / self.prompt_tokens

    def look_up(self, request):
        """How many tokens of its prompt are cached."""
        return self._manager.get_computed_blocks(request, request.num_prompt_tokens - 1)[1]

    def keep(self, request):
        """Cache the blocks of a sequence that has ended."""
        blocks, cached, _ = self._manager.get_computed_blocks(request, request.num_prompt_tokens - 1)
        self.prompt_tokens += request.num_prompt_tokens
        self.cached_tokens += cached
        # The last token is sampled, but never goes through the model.
        computed = request.num_tokens - 1
        allocated = self._manager.allocate_slots(request, computed - cached, cached, blocks)
        assert allocated is not None, "the cache is too small for one sequence"
        self._manager.free(request)
