"""Models that read only text, and whose prompts a chat template writes."""

import transformers

from tests.system.differential.chat_requests import REQUESTS
from tests.system.differential.comparison import compare
from tests.system.differential.front_ends import FrontEnds
from tests.system.differential.made_up import save, template, tokenizer_with


def test_qwen3(tmp_path):
    added = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
    tokenizer = tokenizer_with("<|endoftext|> <|im_start|>", added, template("qwen3"), eos_token="<|im_end|>")
    config = transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], vocab_size=len(tokenizer))
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    save(tmp_path, config, tokenizer, eos_token_id=ends, temperature=0.6, top_k=20, top_p=0.95)
    with FrontEnds(tmp_path) as front_ends:
        assert front_ends.model.family.name == "hermes"
        compare(front_ends, REQUESTS)
