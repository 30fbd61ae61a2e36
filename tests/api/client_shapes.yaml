# The second request of a tool loop, in the shape in which each client sends it. Texts and tools are ours.
# In each, the model has thought "Too bright." and called dim; RESULT stands for the tool's answer.
# All were recorded from the clients in tests/slow, except Claude Code's, which follows the Anthropic SDK's types.
schema: &schema {type: object, properties: {level: {type: integer}}, required: [level], additionalProperties: false}
dim: &dim {name: dim, description: Dim the lamps., parameters: *schema}
chat_call: &chat_call {id: call_7f, type: function, function: {name: dim, arguments: '{"level":40}'}}
call: &call {type: function_call, call_id: call_7f, name: dim, arguments: '{"level":40}'}
output: &output {type: function_call_output, call_id: call_7f, output: RESULT}
thinking: &thinking {type: thinking, thinking: Too bright., signature: unsigned}
use: &use {type: tool_use, id: call_7f, name: dim, input: {level: 40}}
result: &result {type: tool_result, tool_use_id: call_7f, content: RESULT}
tool: &tool {name: dim, description: Dim the lamps., input_schema: *schema}
system: &system {type: text, text: Mind the lamps.}
question: &question {role: user, content: [{type: text, text: Darker.}]}

shapes:
  - client: codex
    path: /v1/responses
    adjusted: reasoning.summary=null
    body:
      input:
        - {type: message, id: msg_1, role: developer, content: [{type: input_text, text: Mind the lamps.}]}
        - {type: message, id: msg_2, role: developer, content: [{type: input_text, text: <skills/>}, {type: input_text, text: <permissions/>}]}
        - {type: message, id: msg_3, role: user, content: [{type: input_text, text: <cwd>/hall</cwd>}]}
        - {type: message, id: msg_4, role: user, content: [{type: input_text, text: Darker.}]}
        - {type: reasoning, id: rs_1, summary: [], content: [{type: reasoning_text, text: Too bright.}], encrypted_content: "prefrontal:VG9vIGJyaWdodC4="}
        - {<<: *call, id: fc_1, status: completed}
        - {<<: *output, id: fco_1}
      tools:
        - {type: function, <<: *dim, strict: false}
        - {type: namespace, name: doors, description: The doors., tools: [{type: function, name: shut, description: Shut one., strict: false, parameters: *schema}]}
      tool_choice: auto
      parallel_tool_calls: true
      reasoning: {summary: auto}
      store: false
      include: [reasoning.encrypted_content]
      prompt_cache_key: 01a2-4893
      client_metadata: {session_id: 01a2-4893, turn_id: 01a2-48ea}
  - client: ai-sdk
    path: /v1/chat/completions
    body:
      messages:
        - {role: system, content: Mind the lamps.}
        - {role: user, content: Darker.}
        - {role: assistant, content: null, reasoning_content: Too bright., tool_calls: [*chat_call]}
        - {role: tool, tool_call_id: call_7f, content: RESULT}
      tools: [{type: function, function: *dim}]
      tool_choice: auto
  - client: ai-sdk
    path: /v1/responses
    body:
      input:
        - {role: developer, content: Mind the lamps.}
        - {role: user, content: [{type: input_text, text: Darker.}]}
        - {type: reasoning, id: rs_1, encrypted_content: "prefrontal:VG9vIGJyaWdodC4=", summary: []}
        - *call
        - *output
      store: false
      include: [reasoning.encrypted_content]
      tools: [{type: function, <<: *dim}]
      tool_choice: auto
  - client: ai-sdk
    path: /v1/messages
    body:
      max_tokens: 4096
      system: [*system]
      messages:
        - *question
        - {role: assistant, content: [*thinking, {<<: *use, caller: {type: direct}}]}
        - {role: user, content: [*result]}
      tools: [*tool]
      tool_choice: {type: auto}
  - client: pydantic-ai
    path: /v1/chat/completions
    body:
      messages:
        - {role: system, content: Mind the lamps.}
        - {role: user, content: Darker.}
        - {role: assistant, reasoning_content: Too bright., content: null, tool_calls: [*chat_call]}
        - {role: tool, tool_call_id: call_7f, content: RESULT}
      stream_options: {include_usage: true}
      tool_choice: auto
      tools: [{type: function, function: {<<: *dim, strict: true}}]
  - client: pydantic-ai
    path: /v1/responses
    body:
      instructions: Mind the lamps.
      input:
        - {role: user, content: Darker.}
        - {type: reasoning, id: rs_1, summary: [], encrypted_content: null, content: [{type: reasoning_text, text: Too bright.}]}
        - *call
        - *output
      tool_choice: auto
      tools: [{type: function, <<: *dim, strict: true}]
  - client: pydantic-ai
    path: /v1/messages
    body:
      max_tokens: 16384
      system: [*system]
      messages:
        - *question
        - {role: assistant, content: [*thinking, *use]}
        - {role: user, content: [{<<: *result, content: [{type: text, text: RESULT}], is_error: false}]}
      tool_choice: {type: auto}
      tools: [*tool]
  - client: litellm
    path: /v1/chat/completions
    body:
      messages:
        - {role: system, content: Mind the lamps.}
        - {role: user, content: Darker.}
        - {role: assistant, content: "", tool_calls: [*chat_call], reasoning_content: Too bright.}
        - {role: tool, tool_call_id: call_7f, content: RESULT}
      tools: [{type: function, function: *dim}]
  - client: litellm
    path: /v1/responses
    body:
      input:
        - {type: message, role: system, content: [{type: input_text, text: Mind the lamps.}]}
        - {type: message, role: user, content: [{type: input_text, text: Darker.}]}
        - {type: reasoning, id: rs_1, summary: [{type: summary_text, text: Too bright.}]}
        - *call
        - *output
      reasoning: {effort: high, summary: detailed}
      tools: [{type: function, <<: *dim, strict: null}]
  - client: litellm
    path: /v1/messages
    adjusted: max_tokens=\d+
    body:
      max_tokens: 128000
      system: [*system]
      messages:
        - *question
        - {role: assistant, content: [*thinking, *use]}
        - {role: user, content: [*result]}
      tools: [{<<: *tool, type: custom}]
  - client: claude-code
    path: /v1/messages?beta=true
    adjusted: tools.web_search=omitted, context_management=null
    body:
      max_tokens: 32000
      system:
        - {type: text, text: "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=5d1f0;"}
        - {<<: *system, cache_control: {type: ephemeral, ttl: 1h}}
      messages:
        - {role: user, content: [{type: text, text: <note>It is late.</note>}, {type: text, text: Darker.}]}
        - {role: assistant, content: [*thinking, *use]}
        - {role: user, content: [{<<: *result, is_error: false, cache_control: {type: ephemeral}}]}
      tools: [*tool, {type: web_search_20250305, name: web_search, max_uses: 8}]
      metadata: {user_id: user_5d_session_1f}
      thinking: {type: adaptive}
      output_config: {effort: high}
      context_management: {edits: [{type: clear_thinking_20251015, keep: all}]}
