"""Made-up checkpoints without weights: a real vocabulary, a real template and a real configuration class."""

import json
import re
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import GenerationConfig, PreTrainedTokenizerFast

from tests.support.templates import GRANITE, TEMPLATES

# A vocabulary's first tokens are its commonest, and a few thousand load in a twentieth of the time.
_ORDINARY_TOKENS = 4096


@cache
def _ordinary_tokens():
    """Granite's `tokenizer.json`, cut short and without its added tokens."""
    file = json.loads(Path(hf_hub_download(GRANITE, "tokenizer.json")).read_text())
    model = file["model"]
    kept = model["vocab"] = {
        piece: token for piece, token in model["vocab"].items() if token < _ORDINARY_TOKENS
    }
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= kept.keys()]
    return json.dumps(file | {"added_tokens": []})


def template(name):
    """One of trl's copies of models' chat templates."""
    return (TEMPLATES / f"{name}.jinja").read_text()


def tokenizer_with(special, added="", chat_template=None, **named):
    """A tokenizer with a model's own tokens, each list separated by spaces.

    The `added` ones are not special, as Qwen's `<think>`. `named` are such as `eos_token`.
    """
    backend = Tokenizer.from_str(_ordinary_tokens())
    backend.add_special_tokens(special.split())
    backend.add_tokens(added.split())
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **named)


def tokenizer_for_template(source, ends, added="", special="", **named):
    """A tokenizer with this template, in which the tokens that it writes between bars are special.

    So are `ends`, of which the first is the `eos_token`.
    """
    barred = " ".join(sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>", source))))
    named = {"bos_token": "<bos>", "eos_token": ends.split()[0], **named}
    return tokenizer_with(f"{ends} {barred} {special}", added, source, **named)


def save(folder, config, *parts, **generation):
    """Write a configuration, tokenizers or processors, and `generation_config.json`. Returns the folder."""
    for part in (config, *parts):
        part.save_pretrained(folder)
    GenerationConfig(do_sample=True, **generation).save_pretrained(folder)
    return folder
