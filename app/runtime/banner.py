"""What the operator reads when the model is ready."""

import json
import shlex

from app.generation.service import Service, routes_of
from app.logs import logger

# A request to try, by the model's main route.
_EXAMPLES: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello!"}], "stream": True},
    "/v1/embeddings": {"input": "Hello!"},
    "/rerank": {"query": "What do pandas eat?", "documents": ["Paris is in France.", "Pandas eat bamboo."]},
    "/classify": {"input": "What a fine day!"},
}


def announce(service: Service, url: str) -> None:
    model, engine = service.serving()
    checkpoint, family = model.checkpoint, model.family
    if checkpoint.device.fallback:
        logger.warning(
            "RUNNING ON THE CPU, with Prefrontal's own executor. It suits trials and tests, not production. "
            "--device cuda fails instead of falling back."
        )
    for warning in model.warnings:
        logger.warning(warning)
    routes = routes_of(model, engine)
    abilities = [name for name, has in (("reasoning", family.reasoning), ("tool calls", family.calls)) if has]
    kind = f"Family      {family.name} ({' and '.join(abilities) or 'content only'})"
    page = f"Playground  {url}/"
    if checkpoint.pooling:
        kind, page = f"Routes      {', '.join(routes)}", f"Reference   {url}/docs"
    body = {"model": model.name, **_EXAMPLES[routes[0]]}
    key = ' -H "authorization: Bearer $API_KEY"' if service.keys else ""
    socket = f"--unix-socket {shlex.quote(service.settings.uds)} " if service.settings.uds else ""
    cache = f"  KV cache    {engine.kv_cache_tokens} tokens\n" if engine.kv_cache_tokens else ""
    logger.info(
        "Ready\n"
        f"  Model       {', '.join(checkpoint.names)}\n"
        f"  Device      {checkpoint.device.name}, {checkpoint.dtype}\n"
        f"  {kind}\n"
        f"  Limits      {engine.max_model_len} tokens of context, {engine.max_num_seqs} sequences at once\n"
        f"{cache}"
        f"  {page}\n"
        f"  Try         curl {socket}{url}{routes[0]}{key} -H 'content-type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}"
    )
