import pydantic
import pytest

pytestmark = pytest.mark.slow


class Sum(pydantic.BaseModel):
    total: int


def test_thinking_is_followed_by_valid_json(smollm3):
    reply = smollm3.openai.chat.completions.parse(
        model=smollm3.model,
        messages=[{"role": "user", "content": "What is 17 + 25? Answer in JSON, under the key total."}],
        response_format=Sum,
        temperature=0,
        max_tokens=100,
        extra_body={"thinking": {"type": "enabled", "budget_tokens": 40}},
    )
    [choice] = reply.choices
    assert choice.message.reasoning_content.strip()
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= 40
    assert choice.message.parsed == Sum(total=42)
    assert choice.finish_reason == "stop"
