"""Sends an item's tensors to each start of the engine once, and not with every request that has the item.

With one front-end, the engine keeps the tensors that it is sent, up to --mm-processor-cache-gb, and a request
may name them by their hash alone. This remembers what has been sent, in a cache of the same size. The two can
differ. The engine then refuses the request before it does anything else with it, and names what it lacks.
That sequence is sent again with all its tensors, which can't fail in the same way.
"""

from dataclasses import replace

import msgspec
from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.multimodal.cache import engine_receiver_cache_from_config
from vllm.multimodal.cache.base import MultiModalCache
from vllm.v1.engine import EngineCoreRequest


def engine_cache_bytes(config: VllmConfig) -> int:
    """0 for an engine that keeps no tensors: one with several front-ends, or under data parallelism."""
    if engine_receiver_cache_from_config(config) is None:
        return 0
    return int(config.model_config.get_multimodal_config().mm_processor_cache_gb * 2**30)


class SentTensors:
    def __init__(self, capacity: int) -> None:
        # The size of each item, by its hash.
        self._sizes = LRUCache[str, int](capacity, getsizeof=lambda size: size)

    def without_known(self, request: EngineCoreRequest) -> EngineCoreRequest:
        """The request as it should be sent. It must be the next one that is."""
        # The engine marks all that a request names as used, before it takes in anything new.
        for feature in request.mm_features:
            self._sizes.get(feature.mm_hash)
        features = []
        for feature in request.mm_features:
            if feature.mm_hash in self._sizes:
                features.append(replace(feature, data=None))
                continue
            features.append(feature)
            size = MultiModalCache.get_item_size(feature.data)
            if 0 < size <= self._sizes.maxsize:
                self._sizes[feature.mm_hash] = size
        return msgspec.structs.replace(request, mm_features=features)
