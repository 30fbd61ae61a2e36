"""The `llm_request` span that vLLM's front-end writes, under the client's `traceparent`."""

from vllm.tracing import SpanAttributes, SpanKind, extract_trace_context, init_tracer, instrument_manual

from app.engine.track import Track


class Tracer:
    def __init__(self, endpoint: str) -> None:
        init_tracer("vllm.llm_engine", endpoint)

    def record(self, track: Track) -> None:
        order = track.order
        attributes = {
            SpanAttributes.GEN_AI_REQUEST_ID: order.request_id,
            SpanAttributes.GEN_AI_REQUEST_N: order.n,
            SpanAttributes.GEN_AI_REQUEST_MAX_TOKENS: order.max_tokens,
            SpanAttributes.GEN_AI_REQUEST_TOP_P: order.sampling.top_p,
            SpanAttributes.GEN_AI_REQUEST_TEMPERATURE: order.sampling.temperature,
            SpanAttributes.GEN_AI_USAGE_PROMPT_TOKENS: len(order.prompt),
            SpanAttributes.GEN_AI_USAGE_COMPLETION_TOKENS: track.tokens,
            SpanAttributes.GEN_AI_LATENCY_E2E: track.latency,
            SpanAttributes.GEN_AI_LATENCY_TIME_TO_FIRST_TOKEN: track.first_token_latency,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_QUEUE: track.queue_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_PREFILL: track.prefill_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_DECODE: track.decode_time,
            SpanAttributes.GEN_AI_LATENCY_TIME_IN_MODEL_INFERENCE: track.prefill_time + track.decode_time,
        }
        instrument_manual(
            span_name="llm_request",
            start_time=int(order.arrival * 1e9),
            attributes={name: value for name, value in attributes.items() if value is not None},
            context=extract_trace_context(order.trace_headers),
            kind=SpanKind.SERVER,
        )
