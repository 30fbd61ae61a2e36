# The second request of a tool loop, in the shape in which each client sends it. Texts and tools are ours.
# In each, the model has thought "Too bright." and called dim; RESULT stands for the tool's answer.
# All follow requests of the clients in tests/system/clients.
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
  - client: agents-sdk
    path: /v1/responses
    body:
      instructions: Mind the lamps.
      input:
        - {role: user, content: Darker.}
        - &sdk_reasoning {type: reasoning, id: rs_1, status: completed, summary: [], content: [{type: reasoning_text, text: Too bright.}]}
        - {<<: *call, id: fc_1, status: completed}
        - *output
      include: []
      tools: [{type: function, <<: *dim, strict: true}]
  - client: agents-sdk
    path: /v1/chat/completions
    body:
      messages:
        - {role: system, content: Mind the lamps.}
        - {role: user, content: Darker.}
        - {role: assistant, content: null, tool_calls: [*chat_call], reasoning_content: Too bright.}
        - {role: tool, tool_call_id: call_7f, content: RESULT}
      tools: [{type: function, function: {<<: *dim, strict: true}}]
  - client: claude-code
    path: /v1/messages?beta=true
    adjusted: tools.defer_loading=false
    body:
      <<: &claude_code
        max_tokens: 32000
        system:
          - {type: text, text: "x-anthropic-billing-header: cc_version=2.1.358.336; cc_entrypoint=sdk-cli;"}
          - {<<: *system, cache_control: {type: ephemeral}}
        tools:
          - {name: Placeholder, description: Not for use., input_schema: {type: object, properties: {}}, defer_loading: true}
          - {<<: *tool, input_schema: {<<: *schema, $schema: "https://json-schema.org/draft/2020-12/schema"}}
        metadata: {user_id: '{"device_id":"1ff5","session_id":"01a2"}'}
        thinking: {type: adaptive, display: omitted}
        output_config: {effort: high}
        context_management: {edits: [{type: clear_thinking_20251015, keep: all}]}
      messages:
        - {role: user, content: [{type: text, text: <system-reminder>It is late.</system-reminder>}, {type: text, text: Darker.}]}
        - {role: system, content: The folder is /hall.}
        - {role: assistant, content: [&hidden {type: thinking, thinking: "", signature: "prefrontal:VG9vIGJyaWdodC4="}, *use]}
        - {role: user, content: [{<<: *result, cache_control: {type: ephemeral}}]}

# Here the model has also said "I will look." and, after dim, called look, which returns a screenshot.
screenshots:
  - client: claude-code
    path: /v1/messages?beta=true
    body:
      <<: *claude_code
      messages:
        - {role: user, content: Darker.}
        - role: assistant
          content: [*hidden, {type: text, text: "I will look.\n\n", citations: []}, *use, {type: tool_use, id: call_9c, name: look, input: {}}]
        # Results come in the order in which the tools finished.
        - role: user
          content:
            - {type: tool_result, tool_use_id: call_9c, content: [{type: image, source: {type: base64, data: iVBORw0KGgo=, media_type: image/png}}]}
            - *result
            - {type: text, text: "<system-reminder>\nMind the steps.\n</system-reminder>"}
        - {role: system, content: [{type: text, text: The folder is /hall., cache_control: {type: ephemeral}}]}
  - client: codex
    path: /v1/responses
    body:
      input:
        - {type: message, id: msg_1, role: developer, content: [{type: input_text, text: Mind the lamps.}]}
        - {type: message, id: msg_2, role: user, content: [{type: input_text, text: Darker.}]}
        - {type: reasoning, id: rs_1, summary: [], content: [{type: reasoning_text, text: Too bright.}], encrypted_content: "prefrontal:VG9vIGJyaWdodC4="}
        - &said {type: message, id: msg_3, role: assistant, status: completed, content: [{type: output_text, text: "I will look.\n\n", annotations: [], logprobs: []}]}
        - {<<: *call, id: fc_1, status: completed}
        - &look {type: function_call, id: fc_2, status: completed, call_id: call_9c, name: look, arguments: "{}"}
        - {<<: *output, id: fco_1}
        - {type: function_call_output, id: fco_2, call_id: call_9c, output: [{type: input_image, image_url: &png "data:image/png;base64,iVBORw0KGgo=", detail: high}]}
      tools: [{type: function, <<: *dim, strict: false}]
      parallel_tool_calls: true
      store: false
  - client: agents-sdk
    path: /v1/responses
    body:
      instructions: Mind the lamps.
      input:
        - {role: user, content: Darker.}
        - *sdk_reasoning
        - *said
        - {<<: *call, id: fc_1, status: completed}
        - *look
        - *output
        - {type: function_call_output, call_id: call_9c, output: [{type: input_image, image_url: *png}]}
      include: []
      tools: [{type: function, <<: *dim, strict: true}]
