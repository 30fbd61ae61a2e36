# The tests of vLLM's that don't pass here, and why. A pattern is a test's folder, file, function or whole name,
# and `*` is any text. `fails_with` is a regular expression that the test's error must have.

# Prefrontal does otherwise on purpose, as the section of the manual says.
differences:
  - why: Beam search, `return_prompt_text`, `prompt_embeds`, and `echo` in a chat are refused.
    see: docs/api.md#fields
    fails_with: (use_beam_search|return_prompt_text|prompt_embeds|echo) is not supported
    tests:
      - "*::test_beam_search_chat_completion"
      - "*::test_beam_search_completion"
      - "*::test_batch_completions"
      - "*/test_prompt_validation.py::test_empty_prompt"
      - "*::test_kv_transfer_prompt_token_ids_return_prompt_text"
      - "*::test_chat_session_with_echo_and_continue_final_message[test_case0]"
  - why: "`add_special_tokens` with a conversation is refused, and so is a request's `chat_template`."
    see: docs/api.md#fields
    fails_with: 400 Client Error
    tests:
      - "*::test_tokenize_chat"
      - "*::test_tokenize_matches_chat_documents"
  - why: SmolLM2's template renders no tools, so they are described in the system message.
    see: docs/prompts.md#adapting-a-history
    fails_with: Left contains \d+ more items
    tests: ["*::test_tokenize_chat_with_tools"]
  - why: Null means absent, so the template's default holds. In vLLM the template gets the null.
    see: docs/api.md#fields
    fails_with: "'reasoning'"
    tests: ["*::test_null_enable_thinking_with_custom_template"]
  - why: "`echo` holds beside `return_token_ids`."
    see: docs/api.md#text-completions
    fails_with: startswith of str|At index 0 diff
    tests:
      - "*::test_echo_logprob_completion_with_return_token_ids"
      - "*::test_comparison_with_prompt_logprobs_and_logprobs"
  - why: "`stream_options` without `stream` is no error."
    see: docs/api.md#streams
    fails_with: DID NOT RAISE BadRequestError
    tests: ["*::test_chat_completion_stream_options", "*::test_completion_stream_options"]
  - why: They look for vLLM's wording of an error, for its `code` or its `param`, or for a second fault.
    see: docs/api.md#errors
    fails_with: "Error code: 40[04]|'code': 404|chat_template_kwargs.padding"
    tests:
      - "*::test_inference_invalid_model_error_is_bounded[chat]"
      - "*::test_inference_invalid_model_error_is_bounded[responses]"
      - "*::test_inference_invalid_model_error_is_bounded[tokens]"
      - "*::test_long_seed"
      - "*::test_out_of_vocab_token_ids"
      - "*::test_chat_logit_bias_multiple_non_integer_keys"
      - "*::test_reject_request_tokenizer_options"
      - "*/test_stateful.py::test_store"
      - "*/test_stateful.py::test_background_error"
      - "*/test_stateful.py::test_cancel_completed"
  - why: "`/v1/chat/completions/batch`, `render_fingerprint` and `abort_requests` aren't served."
    see: docs/configuration.md#what-differs
    fails_with: "404"
    tests:
      - "*::test_inference_invalid_model_error_is_bounded[batch-chat]"
      - "*::test_batched_chat_completions*"
      - "*::test_batch_reasoning_tokens_in_usage"
      - "*::test_worker_serves_its_render_fingerprint"
      - "*::test_abort_requests_is_served_without_tokens_only"
      - "*::test_stream_delivers_abort_finish_chunk"
  - why: The output mode `derender` and `prompt_logprob_token_ids` are refused.
    see: docs/generate.md#fields
    fails_with: 400 Bad Request|parse_context
    tests: ["*/test_serving_tokens.py::test_derender_*", "*::test_generate_prompt_token_id_logprobs"]
  - why: "`min_tokens` past the room for a reply is clamped."
    see: docs/api.md#adjusted-requests
    fails_with: 200 == 400
    tests: ["*::test_generate_rejects_min_tokens_above_*"]
  - why: Every server has a tokenizer, so `--tokens-only` and `--skip-tokenizer-init` are refused.
    see: docs/vllm-flags.md#refused
    fails_with: 200 == 400
    tests: ["*::test_*_rejected_without_tokenizer", "*::test_text_mode_rejected_when_tokens_only"]
  - why: Usage always has its details.
    see: docs/vllm-flags.md#not-needed
    fails_with: CompletionUsa.* == CompletionUsa
    tests: ["*::test_single_chat_session", "*/test_orca_metrics.py::test_single_completion"]
  - why: "`--max-tokenize-tokens` has no effect."
    see: docs/vllm-flags.md#not-needed
    fails_with: 200 == 400
    tests: ["*::test_tokenize_request_rejects_over_limit_requests"]
  - why: Replies carry no timings, so `--enable-per-request-metrics` is refused.
    see: docs/vllm-flags.md#refused
    fails_with: isinstance\(None, dict\)
    tests: ["*::test_per_request_metrics_*"]
  - why: "`enable_response_messages` has no effect."
    see: docs/responses.md#fields
    fails_with: (in|out)put_messages
    tests:
      - "*::test_enable_response_messages"
      - "*::test_output_messages_enabled"
      - "*::test_function_call_with_previous_input_messages"
      - "*::test_system_prompt_override_no_duplication"
      - "*/test_harmony.py::test_streaming"
  - why: A message with no content is an empty one.
    see: docs/responses.md#input-items
    fails_with: DID NOT RAISE BadRequestError
    tests:
      - "*::test_input_list_validation_stops_at_first_invalid_item"
      - "*::test_input_list_reports_only_first_invalid_item"
  - why: No tool runs in the server.
    see: docs/responses.md#tools
    fails_with: tool_output_tokens|output_messages
    tests: ["*::test_code_interpreter", "*::test_mcp_tool_multi_turn", "*::test_mcp_tool_call"]
  - why: A tool that Anthropic runs is left out and reported.
    see: docs/messages.md#fields
    fails_with: DID NOT RAISE BadRequestError
    tests: ["*::test_anthropic_server_tool_is_rejected"]
  - why: "`cache_creation_input_tokens` is always 0."
    see: docs/messages.md#the-reply
    fails_with: cache_creation_input_tokens=0
    tests: ["*::test_anthropic_streaming_cache_usage"]

# The model that stands in for the test's own can't pass it. `vllm serve` must fail it too, with the same error.
stand_ins:
  - why: Granite makes no call in the first scenario.
    fails_with: "'NoneType' object is not subscriptable"
    tests: ["*::test_stop_sequence_interference"]
  - why: Granite tells only the first of two results.
    fails_with: assert '78' in
    tests: ["tool_use/*::test_parallel_tool_calls_with_results[granite-3.1-8b]"]
  - why: SmolLM2 gives the same address again.
    fails_with: "'[\\d.]+' != '[\\d.]+'"
    tests: ["*::test_structured_outputs_regex_chat"]
  - why: SmolLM2 ends this text at once, in every choice.
    fails_with: "repeats: \\{'': "
    tests: ["*::test_parallel_no_streaming", "*::test_parallel_streaming"]
  - why: To SmolLM2, the prompt's fourth token is not the likeliest.
    fails_with: assert 2 == 1
    tests: ["*::test_more_than_one_prompt_logprobs_chat"]
  - why: To SmolLM2, the id that stands for part of a character is a word.
    fails_with: "\\[' tables'\\] == "
    tests: ["*::test_top_logprobs_keep_sampled_entry_on_string_collision*"]
  - why: A script has no logits, so no budget can close its thought.
    fails_with: "!= thinking_token_budget"
    tests: ["*::test_thinking_token_budget_limits_reasoning_with_metrics"]
  - why: SmolLM3's prompt is shorter without thinking, and Qwen3's is longer.
    fails_with: assert \d+ > \d+
    tests: ["*::test_tokenize_reasoning_effort_changes_prompt"]

not_run:
  - why: They fetch an image or the weather from an outside host.
    tests:
      - "*/test_extra_content_fields.py"
      - "*/test_tokenization_vlm.py"
      - "*/test_tokenize_then_chat_vlm.py"
      - "*/test_harmony.py::test_function_calling"
      - "*/test_harmony.py::test_function_calling_multi_turn"
      - "*/test_harmony.py::test_function_calling_full_history"
      - "*/test_harmony.py::test_function_calling_with_stream"
  - why: >-
      The whole file is about something that we refuse: `prompt_embeds`, `--skip-tokenizer-init` or `--tool-server`.
      Their fixtures need models that are not at hand.
    tests:
      - "*/test_chat_completion_with_prompt_embeds.py"
      - "*/test_token_in_token_out.py"
      - "*/test_mcp_tools.py"
  - why: They are about one model's own format or tokenizer, and that model is not at hand.
    tests:
      - "*/test_response_template_parser.py"
      - "*/test_serving_chat.py"
      - "*/test_functiongemma_tool_parser.py"
      - "*/test_openai_tool_parser.py"
      - "*::test_truncated_echo_excludes_only_added_special_tokens"
      - tool_use/mistral
  - why: They repeat, for other models, tests that run on Granite.
    tests:
      - "*/test_hermes_tool_parser.py::*[llama]"
      - tool_use/*[hermes]
      - tool_use/*[llama*]
      - tool_use/*[mistral*]
      - tool_use/*[granite-3.0-8b]
      - tool_use/*[internlm]
      - tool_use/*[toolACE]
  - why: They need vLLM's GPU workers, to load tensorized weights, to watermark, or for tensor parallelism.
    tests:
      - "*/test_tensorizer_entrypoint.py"
      - "*::test_function_tool_use[watermarked*]"
      - "*::test_thinking_token_budget_qwen35_*"
  - why: They need a GPU's sampler, Qwen3's adapters, a model that reasons, or engine flags that the stand-ins don't get.
    tests:
      - "*::test_generate_sampling_mask"
      - "*::test_generate_with_lora_adapter"
      - "*::test_render_then_generate_forwards_reasoning_ended"
      - "*::test_generate_explicit_null_max_tokens_respects_server_cap"
      - "*::test_generate_priority_*"
  - why: vLLM skips them itself.
    tests: ["*/test_harmony.py::test_web_search", "*/test_harmony.py::test_code_interpreter_streaming"]
