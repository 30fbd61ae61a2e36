"""Generated tool loops under any chat template, with a tiny tokenizer that has the template's markers.

The "model" writes each turn as the template would, in tokens that no tokenizer would choose. What must follow
it is read off the usual rendering of a plain copy of the history, with none of the server's bridging.
"""

import json
import re
from itertools import count
from os.path import commonprefix

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.conftest import local_server
from tests.support.read_back import MARKER_TOKEN, STOPS, TURNS, Subject, Turn
from tests.support.replay import say

_PROPERTIES = {"gain": {"type": "number"}, "city": {"type": "string"}}
_PARAMETERS = {"type": "object", "properties": {k: v | {"description": k} for k, v in _PROPERTIES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": _PARAMETERS}}
    for name in ("tune", "plan")
]
_FILLING = ("the tide", "  two  spaces", "é 語 🦜", "a\n\nb", "1 < 2", "it's")


class TemplateModel:
    """A model's folder, without weights, for one template."""

    def __init__(self, source, folder):
        self.subject = Subject(source)
        self.folder = folder
        written = "".join([source, *(self.subject.rendered(turn) for turn in TURNS)])
        self.stops = ["</s>", *(stop for stop in [*STOPS, "<|end|>"] if stop in written and stop != "</s>")]
        # Tags with the name of an argument are spelled in ordinary tokens.
        found = {
            each for each in MARKER_TOKEN.findall(written) if not re.search("['\"{}(),+]|city|gain", each)
        }
        self.markers = sorted({"<s>", *self.stops, *found}, key=len, reverse=True)
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        inner.train_from_iterator(
            [written, *_FILLING * 50],
            trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False),
        )
        for marker in self.markers:
            is_special = marker in ("<s>", *self.stops) or re.match("<[|｜]", marker) is not None
            inner.add_tokens([AddedToken(marker, special=is_special, normalized=False)])
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=source
        )

    def serve(self):
        self.tokenizer.save_pretrained(self.folder)
        ends = [self.token(stop) for stop in self.stops if self.subject.stop.fullmatch(stop)]
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": ends}
        config |= {"vocab_size": len(self.tokenizer), "max_position_embeddings": 32768}
        (self.folder / "config.json").write_text(json.dumps(config))
        (self.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        return local_server(model=str(self.folder))

    def token(self, marker):
        return self.tokenizer.convert_tokens_to_ids(marker)

    def oddly_split(self, text, rng):
        """Each marker is its token, and the text between them is cut at random before it is tokenized."""
        ids = []
        for part in re.split(f"({'|'.join(map(re.escape, self.markers))})", text):
            while part:
                size = len(part) if part in self.markers else rng.randint(1, 5)
                ids += self.tokenizer.encode(part[:size], add_special_tokens=False)
                part = part[size:]
        return ids


def run_loop(model, server, agent, rng, turns=5):
    """Let `agent` go through a loop, and assert what must hold for each prompt."""
    words = (f"W{number}W" for number in count(10))
    plain = [{"role": "user", "content": f"Question {rng.random()}"}]
    agent.say(plain[0]["content"])
    sequence, expected = [], None
    calls_at_once = 2 if server.core.model.prompts.capabilities.parallel_calls else 1
    for _ in range(turns):
        word = next(words)
        turn = _turn(
            rng, word, calls_at_once if model.subject.writes_calls() and agent.fields.get("tools") else 0
        )
        output = model.subject.output(turn)[1]
        if word not in output:  # The template writes no such turn.
            turn = Turn(content=word)
            output = model.subject.output(turn)[1]
            output = output if word in output else word
        stop = model.subject.stop_token(turn) or _stop_before_next(model, server, plain, turn, word)
        reply = [
            *model.oddly_split(output + rng.choice(["", " ", "\n"]) * (not turn.calls), rng),
            model.token(stop),
        ]
        server.core.stub.queued.append(say(ids=reply, step=rng.choice([1, 7, 999])))
        agent.ask(stream=rng.random() < 0.5, **_thinking(agent))

        prompt = list(server.core.stub.received[-1].prompt_token_ids)
        about = f"{agent.path} gave {model.tokenizer.decode(prompt)[-400:]!r}"
        assert agent.adjusted is None and prompt[: len(sequence)] == sequence, f"{agent.adjusted}: {about}"
        if expected is not None:
            assert prompt[len(sequence) :] == expected, f"{about}, not {model.tokenizer.decode(expected)!r}"
        sequence = prompt + reply

        if turn.calls and not agent.call_ids:  # No family reads them.
            return
        plain.append(_plain_message(turn, agent.call_ids))
        results = {call_id: f"{next(words)} {rng.choice(_FILLING)}" for call_id in agent.call_ids}
        plain += [{"role": "tool", "tool_call_id": key, "content": text} for key, text in results.items()]
        if results:
            agent.answer(dict(rng.sample(list(results.items()), len(results))))
        if not results or rng.random() < 0.2:
            plain.append({"role": "user", "content": next(words)})
            agent.say(plain[-1]["content"])
        rng.choice([agent.serialize_again, agent.drop_reasoning, list])()
        following = (
            plain[-1]["content"].split()[0] if not results else next(iter(results.values())).split()[0]
        )
        expected = _after_reply(
            model,
            _usual_prompt(server, agent, plain),
            word,
            following,
            stop,
            output.partition(word)[2] * bool(turn.calls),
        )


def _thinking(agent):
    return {"chat_template_kwargs": {"enable_thinking": True}}


def _turn(rng, word, max_calls):
    """A turn whose last text is `word`."""
    reasoning = rng.choice(["", f"Hm, {rng.choice(_FILLING)}."])
    if not max_calls or rng.random() < 0.35:
        return Turn(reasoning, f"So {rng.choice(_FILLING)} {word}")
    calls = [("plan", {"city": rng.choice(_FILLING)}), ("tune", {"gain": 2.0, "city": word})]
    return Turn(reasoning, rng.choice(["", "", "I will check."]), tuple(calls[-rng.randint(1, max_calls) :]))


def _plain_message(turn, call_ids):
    if not turn.calls:
        return {"role": "assistant", "content": turn.content}
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(call_ids, turn.calls, strict=True)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _usual_prompt(server, agent, messages):
    tools = TOOLS if agent is None or agent.fields.get("tools") else None
    return server.post("/tokenize", messages=messages, tools=tools, **_thinking(agent))["tokens"]


def _stop_before_next(model, server, plain, turn, word):
    """The stop token of a template that writes none until another message follows, or else EOS."""
    ids = [f"call{at:05}" for at in range(len(turn.calls))]
    following = [{"role": "tool", "tool_call_id": each, "content": "W00W"} for each in ids]
    messages = [*plain, _plain_message(turn, ids), *(following or [{"role": "user", "content": "W00W"}])]
    between = (
        model.tokenizer.decode(_usual_prompt(server, None, messages)).partition(word)[2].partition("W00W")[0]
    )
    found = model.subject.stop.search(between)
    return found[0] if found else "</s>"


def _after_reply(model, usual, word, following, stop, closing):
    """The ids of the usual prompt after the token that ends the turn in which `word` comes last.

    `closing` is the markup of calls that the model has written after that word.
    """
    text = model.tokenizer.decode(usual)
    start = text.rindex(word) + len(word)
    between = text[start : text.index(following, start)]
    ends = [stop] if stop in between else [each for each in model.stops if each in between]
    # A template that writes no such token goes on right after the answer, or after the calls' markup.
    closed = commonprefix([closing, between])  # noqa: RUF071
    end = start + min((between.index(each) + len(each) for each in ends), default=len(closed))
    return model.tokenizer.encode(text[end:], add_special_tokens=False)
