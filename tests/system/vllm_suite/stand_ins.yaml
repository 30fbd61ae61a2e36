# Which of vLLM's tests run, and on what. Paths are under its tests/entrypoints/e2e, and `*` is any text.
paths:
  - anthropic
  - openai/chat_completion
  - openai/completion
  - openai/responses
  - openai/test_chunked_prompt.py
  - openai/test_return_token_ids.py
  - openai/test_return_tokens_as_ids.py
  - scale_out/token_in_token_out/test_serving_tokens.py
  - serve/instrumentator/test_orca_metrics.py
  - serve/tokenize
  - tool_parsers
  - tool_use
# This file can't be imported without its model. All of it is about `prompt_embeds`, which we refuse.
left_out: [openai/completion/test_completion_with_prompt_embeds.py]

# The model that answers a test: the first whose pattern matches.
#   smollm2, granite   real weights on the CPU executor. Granite calls tools. Neither of them reasons.
#   scripted           SmolLM2's tokenizer and template, with the answers below. It has no logits, so grammars and
#                      budgets have no effect. Ours starts in seconds, so it takes the tests that need a flag.
#   reasoning          The same with SmolLM3's, and a thought before each answer.
models:
  anthropic/*::test_anthropic_tool_call*: granite
  anthropic/*::test_anthropic_structured_output: granite
  anthropic/*::test_simple_messages: scripted
  anthropic/*::test_system_message: scripted
  anthropic: smollm2
  "*/test_chat.py::test_response_format_json_*": granite
  "*/test_chat.py::test_structured_outputs_json_chat": scripted
  "*/test_chat.py::test_structured_outputs_choice_chat": scripted
  "*/test_chat.py::test_complex_message_content": scripted
  "*/test_chat.py::test_custom_role": scripted
  "*/test_chat.py::test_extra_fields_allowed": scripted
  "*/test_chat.py": smollm2
  "*/test_chat_completion.py": smollm2
  "*/test_chat_echo.py::test_prompt_logprobs": smollm2
  "*/test_chat_logit_bias_validation.py": smollm2
  "*/test_logprob_token_ids.py": smollm2
  "*/test_completion.py::test_completion_streaming": scripted
  "*/test_completion.py": smollm2
  "*/test_completion_with_function_calling.py::test_named_tool_use": reasoning
  "*/test_completion_with_function_calling.py::test_function_tool_use": reasoning
  "*/test_completion_with_function_calling.py": granite
  "*/test_function_call.py::test_named_tool_use": granite
  "*/test_function_call.py::test_custom_tool_use": granite
  "*/test_function_call.py::test_client_tool_search_*": granite
  "*/test_namespace_tool_separator.py": granite
  "*/test_structured_output.py": granite
  "*/test_return_token_ids.py::test_chat_completion_with_tool_use": scripted
  "*/test_return_token_ids.py": smollm2
  "*::test_same_response_as_chat_completions": smollm2
  "*::test_text_mode_*match*": smollm2
  tool_parsers: granite
  tool_use: granite
  "*::test_completion_return_tokens_as_token_ids_completion": smollm2
  "*::test_render_then_generate_*": reasoning
  "*/test_include_reasoning.py": reasoning
  "*/test_thinking_token_budget.py": reasoning
  "*/test_tokenize_matches_chat.py": reasoning
  openai/responses: reasoning
  "*": scripted

# Each model goes by all of these names.
names:
  - Qwen/Qwen3-0.6B
  - Qwen/Qwen3-1.7B
  - Qwen/Qwen3-8B
  - openai/gpt-oss-20b
  - openai-community/gpt2
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - Qwen/Qwen2-1.5B-Instruct
  - Qwen/Qwen2.5-1.5B-Instruct
  - HuggingFaceH4/zephyr-7b-beta
  - ibm-granite/granite-4.0-h-tiny
  - claude-3-7-sonnet-latest

# These are about a GPU, or about the test's own model. Any other flag is passed on.
ignored_flags:
  - --attention-backend
  - --block-size
  - --dtype
  - --enable-chunked-prefill
  - --enable-lora
  - --enable-prefix-caching
  - --enforce-eager
  - --gpu-memory-utilization
  - --kv-cache-memory-bytes
  - --lora-modules
  - --max-cpu-loras
  - --max-lora-rank
  - --max-model-len
  - --max-num-batched-tokens
  - --max-num-seqs
  - --no-async-scheduling
  - --no-enable-prefix-caching
  - --port
  - --reasoning-parser
  - --structured-outputs-config.backend
  - --tokenizer
  - --tool-call-parser
  - --watermark-config

# The variables of a test that its server gets.
variables: [VLLM_API_KEY]

thought: >-
  Let me read the question once more, and work out one step after another what a good answer to it would have to say,
  before I write any of it down.

# Each is chosen by a regular expression that is found in the prompt, and the first one wins.
long_answers: [long story, must exceed 350 words]
answers:
  '</tool_response>|Result of': It is 20 degrees there.
  dummy_function_name.*different name: |-
    <tool_call>
    {"name": "dummy_function_name", "arguments": {"name": "Bo", "age": 41, "skills": ["a", "b", "c"], "work_history": []}}
    </tool_call>
  dummy_function_name: |-
    <tool_call>
    {"name": "dummy_function_name", "arguments": {"name": "Al", "age": 30, "skills": ["a", "b", "c"], "work_history": []}}
    </tool_call>
  different name: '{"name": "Bo", "age": 41, "skills": ["a", "b", "c"], "work_history": []}'
  employee profile: '{"name": "Al", "age": 30, "skills": ["a", "b", "c"], "work_history": []}'
  pick another one: Swift
  type-safe: Kotlin
  without any other text: "2"
  get_horoscope: |-
    <tool_call>
    {"name": "get_horoscope", "arguments": {"sign": "Aquarius"}}
    </tool_call>
  get_time for Tokyo: |-
    <tool_call>
    {"name": "get_weather", "arguments": {"location": "Berlin"}}
    </tool_call>
    <tool_call>
    {"name": "get_time", "arguments": {"location": "Tokyo"}}
    </tool_call>
  get_current_weather: |-
    <tool_call>
    {"name": "get_current_weather", "arguments": {"city": "Berlin", "country": "Germany", "unit": "celsius"}}
    </tool_call>
  get_weather.*latitude: |-
    <tool_call>
    {"name": "get_weather", "arguments": {"latitude": 48.9, "longitude": 2.4}}
    </tool_call>
  get_weather function|get_weather.*in Paris: |-
    <tool_call>
    {"name": "get_weather", "arguments": {"location": "Berlin"}}
    </tool_call>
  13 \* 24: It is 312. QED.
  result by 2: It is 30. QED.
  Answer with a JSON object: '{"answer": 2}'
  You are a pirate: Arrr, I be well.
  Say hello\.: Hello
  science fair: '{"name": "Science fair", "date": "Friday", "participants": ["Alice", "Bob"]}'
  countries are in the EU: There are 27 member states.
  real name is Mark: Mark
  name is John: John
  "": Here is an answer that is short, but has more than ten tokens.
