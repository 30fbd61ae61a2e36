"""The rows of `RequestBody.unsupported` and `RequestBody.reported` that several protocols share."""

from app.api.fields.unsupported import OFF, Reported, Unsupported

_GUIDED = Unsupported("Use structured_outputs or response_format, on /v1/chat/completions.")

# vLLM's additions to every protocol that generates.
VLLM_UNSUPPORTED = {
    "use_beam_search": Unsupported(harmless=[False]),
    "length_penalty": Unsupported("It applies to beam search.", harmless=[1]),
    "best_of": Unsupported("Use n.", harmless=[1]),
    "logprob_token_ids": Unsupported(harmless=[[]]),
    "return_token_offsets": Unsupported(harmless=[False]),
    "return_prompt_text": Unsupported("Use /tokenize.", harmless=[False]),
    "repetition_detection": Unsupported("Use the no_repeat_ngram logits processor."),
    "vllm_xargs": Unsupported("Use logits_processors.", harmless=[{}]),
    "ec_transfer_params": Unsupported(harmless=[{}]),
    "mm_processor_kwargs": Unsupported("The operator sets them, with --mm-processor-kwargs.", harmless=[{}]),
    "media_io_kwargs": Unsupported("The operator sets them, with --media-io-kwargs.", harmless=[{}]),
    "prompt_embeds": Unsupported("Send text or token ids."),
    "watermarking": Unsupported(harmless=[True]),
    "stream_interval": Unsupported(harmless=[1]),
    "guided_json": _GUIDED,
    "guided_regex": _GUIDED,
    "guided_choice": _GUIDED,
    "guided_grammar": _GUIDED,
}
VLLM_REPORTED = {
    "request_id": Reported(),
    "return_weight_versions": OFF,
    "routed_experts_prompt_start": Reported(harmless=[0]),
    "mm_payload": Reported("none", harmless=["none"]),
    "return_mm_kwargs": OFF,
}

# vLLM's additions to a request that has a conversation.
CHAT_TEMPLATE = {"chat_template": Unsupported("The operator sets the template, with --chat-template.")}
CONVERSATION_UNSUPPORTED = {
    **VLLM_UNSUPPORTED,
    **CHAT_TEMPLATE,
    "add_special_tokens": Unsupported("The chat template writes them.", harmless=[False]),
    "echo": Unsupported("Use /v1/completions.", harmless=[False]),
}
# Those that chat honours, and that Responses and Messages don't.
CHAT_ONLY = {
    "add_generation_prompt": Reported("true", harmless=[True]),
    "continue_final_message": Reported(harmless=[False]),
    "documents": Reported(),
    "prompt_logprobs": Reported(),
    "return_token_ids": OFF,
    "return_tokens_as_token_ids": Reported(harmless=[False]),
    "truncate_prompt_tokens": Reported(),
}

# What chat and Responses both ask of OpenAI's service.
OPENAI_REPORTED = {
    "store": OFF,
    "service_tier": Reported("default", harmless=["auto", "default"]),
    "prompt_cache_options": Reported(),
    "prompt_cache_retention": Reported("in_memory", harmless=["in_memory", "in-memory"]),
}
OBFUSCATION = {"stream_options.include_obfuscation": OFF}

# No tool search or program runs here, so every tool is shown to the model, which calls it itself.
TOOL_REPORTED = {
    "tools.allowed_callers": Reported("direct", harmless=[["direct"], []]),
    "tools.defer_loading": OFF,
}
