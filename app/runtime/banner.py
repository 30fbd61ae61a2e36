"""What the operator reads when the model is ready."""

import json
import shlex

from app.generation.service import Service
from app.logs import logger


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
    abilities = [name for name, has in (("reasoning", family.reasoning), ("tool calls", family.calls)) if has]
    body = {"model": model.name, "messages": [{"role": "user", "content": "Hello!"}], "stream": True}
    key = ' -H "authorization: Bearer $API_KEY"' if service.keys else ""
    logger.info(
        "Ready\n"
        f"  Model       {', '.join(checkpoint.names)}\n"
        f"  Device      {checkpoint.device.name}, {checkpoint.dtype}\n"
        f"  Family      {family.name} ({' and '.join(abilities) or 'content only'})\n"
        f"  Limits      {engine.max_model_len} tokens of context, {engine.max_num_seqs} sequences at once\n"
        f"  Playground  {url}/\n"
        f"  Try         curl {url}/v1/chat/completions{key} -H 'content-type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}"
    )
