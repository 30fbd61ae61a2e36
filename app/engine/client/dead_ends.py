"""Finds sampling fields that together can rule out every token.

vLLM then samples from a row in which nothing is possible, and returns token 0 as if the model had chosen it.
Only `allowed_token_ids` leaves few enough tokens for that. Two things can take the rest away: `min_tokens`
forbids the stop tokens for a while, and a bad word forbids its last token wherever the output ends in its
other tokens. So the only outputs to try are the empty one and each bad word without its last token.
"""

from collections.abc import Sequence

from vllm.sampling_params import SamplingParams

from app.errors import ApiError

_TokenIds = tuple[int, ...]


def check_no_dead_end(params: SamplingParams) -> None:
    """`params` have been through vLLM's input processor, which tokenizes the bad words."""
    if not params.allowed_token_ids:
        return
    allowed = set(params.allowed_token_ids)
    bad_words = [tuple(word) for word in params.bad_words_token_ids or ()]
    for output in sorted({(), *(word[:-1] for word in bad_words)}, key=len):
        left = allowed - {word[-1] for word in bad_words if _ends_with(output, word[:-1])}
        cause = "bad_words"
        if left and len(output) < params.min_tokens:
            left -= params.all_stop_token_ids
            cause = "min_tokens"
        if not left and _can_go_on_from(output, params, allowed, bad_words):
            where = f"after the tokens {list(output)}" if output else "to begin with"
            message = f"allowed_token_ids and {cause} leave no token {where}. Allow more tokens."
            raise ApiError(message, param="allowed_token_ids")


def _ends_with(output: _TokenIds, ending: _TokenIds) -> bool:
    return len(ending) <= len(output) and output[len(output) - len(ending) :] == ending


def _can_go_on_from(
    output: _TokenIds, params: SamplingParams, allowed: set[int], bad_words: Sequence[_TokenIds]
) -> bool:
    """Whether a sequence can write `output` and still need another token."""
    if len(output) >= params.max_tokens or not allowed.issuperset(output):
        return False
    beginnings = [output[:end] for end in range(1, len(output) + 1)]
    return not any(_ends_with(beginning, word) for beginning in beginnings for word in bad_words)
