"""The most that each of Prefrontal's figures may be."""

# CPU time, relative to vllm-rs.
AGAINST_REFERENCE = {
    "chat": 0.7,
    "tools": 0.8,
    "long-tool": 0.8,
    "logprobs": 0.8,
    "short": 1.5,
    "agent": 1.0,
    "agent-tools": 1.0,
}
# CPU time, relative to a workload that is the same but for its protocol, which is Chat.
AGAINST_CHAT = {
    "chat-responses": ("chat", 1.3),
    "chat-messages": ("chat", 1.3),
    "chat-stored": ("chat", 1.5),
    "agent-responses": ("agent", 1.3),
    "agent-messages": ("agent", 1.3),
    "agent-stored": ("agent", 1.5),
    "agent-chained": ("agent", 1.5),
}
# A turn's CPU time with the longer history, relative to the shorter.
HISTORY_GROWTH = 5
# A turn's CPU time with ten screenshots, relative to `vllm serve`.
SCREENSHOTS = 0.33
# The percentage of a core that polling /metrics takes.
POLLING = 2
# The memory of all processes when idle, relative to `vllm serve`.
IDLE_MEMORY = 1.0
