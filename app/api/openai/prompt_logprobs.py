"""The `prompt_logprobs` of a reply, in vLLM's shape."""

from msgspec import Raw

from app.api.replies.encoder import encode
from logprobs import Entry, TokenText


def prompt_logprobs(token_text: TokenText, entries: list[Entry | None], top: int) -> Raw:
    """For each token of the prompt: itself and its `top` alternatives, by id. The first token has null."""
    rows = [None if entry is None else _row(token_text, entry, top) for entry in entries]
    return Raw(encode(rows))


def _row(token_text: TokenText, entry: Entry, top: int) -> Raw:
    """Encoded by itself, because one long call to the encoder would keep the GIL from the event loop."""
    ranked = [(entry.token_id, entry.logprob, entry.rank)]
    ranked += zip(entry.top_ids, entry.top_logprobs, range(1, top + 1), strict=False)
    scores = {
        token: {"logprob": logprob, "rank": rank, "decoded_token": token_text.text(token)}
        for token, logprob, rank in ranked
    }
    return Raw(encode(scores))
