"""Compares two greedy runs of one prompt, with allowance for a GPU's rounding.

A GPU adds numbers in an order that depends on the batch, so logits differ a little between runs. Where the
two likeliest tokens are nearly tied, each run may take another one, and all that follows differs. That is no
fault. It is one if a run takes a token that the other run rated far below its own.
"""

from app.check.findings import Fault
from app.check.replies import RatedToken, SeenReply

# The fields with which a reply lists every token that the engine wrote.
EVERY_TOKEN = {"logprobs": True, "logprobs_scope": "all"}
# In logprob. Logits in bfloat16 move in steps of up to 0.25, and quantized experts add a few such steps.
_NEAR_TIE = 1.0


def part_at_near_tie(first: SeenReply, second: SeenReply) -> bool:
    """False if they have the same tokens as far as both go. Raises a `Fault` if they part at no tie."""
    for reply in (first, second):
        if len(reply.choice.tokens) != reply.usage.completion_tokens:
            counts = f"{len(reply.choice.tokens)} entries for {reply.usage.completion_tokens} tokens"
            raise reply.fault(f'With logprobs_scope "all", the reply has {counts}.')
    for at, (one, other) in enumerate(zip(first.choice.tokens, second.choice.tokens, strict=False)):
        if one.is_same(other):
            continue
        gap = max(_lead(one, other), _lead(other, one), abs(one.logprob - other.logprob))
        if gap > _NEAR_TIE:
            message = (
                f"Two greedy runs part at token {at + 1}, with {one.token!r} and {other.token!r}. "
                f"These are at least {gap:.2f} apart in logprob, which is more than rounding."
            )
            raise Fault(message, first.request, second.request)
        return True
    return False


def _lead(taken: RatedToken, rival: RatedToken) -> float:
    """How much likelier than `rival` the run that took `taken` found it, at least."""
    for alternative in taken.top_logprobs:
        if alternative.is_same(rival):
            return abs(taken.logprob - alternative.logprob)
    # A token that isn't listed is no likelier than the last that is.
    return taken.logprob - min((each.logprob for each in taken.top_logprobs), default=taken.logprob)
