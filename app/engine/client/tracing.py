"""The `llm_request` span that vLLM's front-end writes, under the client's `traceparent`."""

from vllm.tracing import SpanAttributes, SpanKind, extract_trace_context, init_tracer, instrument_manual

from app.engine.client.sequence import SequenceState


class Tracer:
    def __init__(self, endpoint: str) -> None:
        init_tracer("vllm.llm_engine", endpoint)

    def record(self, sequence: SequenceState) -> None:
        request = sequence.request
        attributes = {
            SpanAttributes.GEN_AI_REQUEST_ID: request.request_id,
            SpanAttributes.GEN_AI_REQUEST_N: request.n,
            SpanAttributes.GEN_AI_REQUEST_MAX_TOKENS: request.max_tokens,
            SpanAttributes.GEN_AI_REQUEST_TOP_P: request.sampling.top_p,
            SpanAttributes.GEN_AI_REQUEST_TEMPERATURE: request.sampling.temperature,
            SpanAttributes.GEN_AI_USAGE_PROMPT_TOKENS: len(request.prompt),
            SpanAttributes.GEN_AI_USAGE_COMPLETION_TOKENS: sequence.tokens,
            SpanAttributes.GEN_AI_LATENCY_E2E: sequence.latency,
            SpanAttributes.GEN_AI_LATENCY_TIME_TO_FIRST_TOKEN: sequence.first_token_latency,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_QUEUE: sequence.queue_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_PREFILL: sequence.prefill_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_DECODE: sequence.decode_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_INFERENCE: sequence.prefill_time
            + sequence.decode_time,
        }
        instrument_manual(
            span_name="llm_request",
            start_time=int(request.arrival * 1e9),
            attributes={name: value for name, value in attributes.items() if value is not None},
            context=extract_trace_context(request.trace_headers),
            kind=SpanKind.SERVER,
        )
