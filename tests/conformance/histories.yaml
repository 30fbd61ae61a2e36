# Histories that lose text in a bare template. Other templates' cases are in tests/prompt, with no server.
- name: results arrive in another order than their calls
  server: xml
  tools: [dim]
  messages:
  - {role: user, content: Dim both.}
  - role: assistant
    content: null
    tool_calls:
    - {id: a, type: function, function: {name: dim, arguments: '{"level": 1}'}}
    - {id: b, type: function, function: {name: dim, arguments: '{"level": 2}'}}
  - {role: tool, tool_call_id: b, content: SECOND-RESULT}
  - {role: tool, tool_call_id: a, content: FIRST-RESULT}
  prompt: {order: [FIRST-RESULT, SECOND-RESULT]}

- name: a past answer quotes the reasoning's closer
  server: xml
  tools: [dim]
  messages:
  - {role: user, content: Hi}
  - {role: assistant, content: 'EARLY: the tag </think> ends it.'}
  - {role: user, content: Go on.}
  prompt: {has: [EARLY]}

- name: a late system message keeps its place
  server: xml
  messages:
  - {role: user, content: Hi}
  - {role: assistant, content: EARLY}
  - {role: system, content: HOUSE-RULES}
  - {role: user, content: Go on.}
  prompt: {order: [EARLY, HOUSE-RULES, Go on.]}
