"""Compares what the two front-ends send for the same requests.

They must agree exactly, unless the case states the difference. Each kind of difference has a `reason`, which
is what the docs say of it, and fails if the two no longer differ in just that way.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.system.differential.front_ends import Refusal, Sent


@dataclass(frozen=True)
class AsIf:
    """We send what vLLM sends for another request: the one that `change` makes of the body."""

    reason: str
    change: Callable[[dict], dict]

    def check(self, front_ends, body):
        ours = front_ends.ours(body)
        assert_same(front_ends, ours, front_ends.vllms(self.change(body)))
        assert ours != front_ends.vllms(body), "they no longer differ"


@dataclass(frozen=True)
class Replaced:
    """Our prompt has the text `ours` wherever vLLM's has `vllms`."""

    reason: str
    vllms: str
    ours: str

    def check(self, front_ends, body):
        ours, vllms = front_ends.ours(body), front_ends.vllms(body)
        assert (type(ours), type(vllms)) == (Sent, Sent), (ours, vllms)
        before = _text(front_ends, vllms.ids)
        assert self.vllms in before, f"vLLM's prompt is {before!r}"
        after = before.replace(self.vllms, self.ours)
        # A tokenizer that reads no control token in text, as Mistral's, leaves only the text to compare.
        if _encode(front_ends, before) == vllms.ids:
            ids = _encode(front_ends, after)
        else:
            assert _text(front_ends, ours.ids) == after
            ids = ours.ids
        media = []
        for item in vllms.media:
            start = _text(front_ends, vllms.ids[: item.offset]).replace(self.vllms, self.ours)
            media.append(replace(item, offset=len(_encode(front_ends, start))))
        sampling = dict(vllms.sampling)
        if "max_tokens" not in body:  # It is then what the prompt leaves of the context.
            sampling["max_tokens"] -= len(ids) - len(vllms.ids)
        assert_same(front_ends, ours, Sent(ids, media, sampling))


@dataclass(frozen=True)
class Refused:
    """One or both refuse the request, with these words in the message. None means that it is served."""

    reason: str
    by_vllm: str | None = None
    by_us: str | None = None

    def check(self, front_ends, body):
        for result, words in ((front_ends.vllms(body), self.by_vllm), (front_ends.ours(body), self.by_us)):
            assert isinstance(result, Sent if words is None else Refusal), result
            assert words is None or words in result.message, result


def compare(front_ends, requests, differences=None):
    """Send each request to both, and report all that fail. `differences` are by the request's name."""
    differences = differences or {}
    assert differences.keys() <= requests.keys()
    failures = []
    for name, body in requests.items():
        try:
            if name in differences:
                differences[name].check(front_ends, body)
            else:
                assert_same(front_ends, front_ends.ours(body), front_ends.vllms(body))
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)


def assert_same(front_ends, ours, vllms):
    refusals = {who: each for who, each in (("ours", ours), ("vLLM", vllms)) if isinstance(each, Refusal)}
    assert not refusals, refusals
    assert ours.ids == vllms.ids, _first_difference(front_ends, ours.ids, vllms.ids)
    assert ours.media == vllms.media, f"the media differ\n  ours {ours.media}\n  vLLM {vllms.media}"
    values = {name: (value, vllms.sampling[name]) for name, value in ours.sampling.items()}
    unequal = {name: pair for name, pair in values.items() if pair[0] != pair[1]}
    assert not unequal, f"the sampling differs (ours, vLLM's): {unequal}"


def _first_difference(front_ends, ours, vllms):
    pairs = enumerate(zip(ours, vllms, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(ours), len(vllms)))
    ours, vllms = (_text(front_ends, ids[max(at - 8, 0) : at + 60]) for ids in (ours, vllms))
    return f"the ids differ from {at}\n  ours {ours!r}\n  vLLM {vllms!r}"


def _text(front_ends, ids):
    return front_ends.model.decode(ids)


def _encode(front_ends, text):
    return list(front_ends.tokenizer.encode(text, add_special_tokens=False))
