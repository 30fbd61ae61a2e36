-- A store of format 3: that of v2.sql, to which a server has added a rollout of two turns. v3.json has what
-- that server answered, and v3_rollout.json the rollout's next request with its prompt.
-- It is SQLite's SQL: PostgreSQL's differs in three types, and in how bytes are written.

CREATE TABLE prefrontal_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY);
INSERT INTO prefrontal_version VALUES ('3');

CREATE TABLE prefrontal_documents (
    digest TEXT NOT NULL,
    size BIGINT NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (digest)
);
INSERT INTO prefrontal_documents VALUES ('58c6b30af7b53f08afbbc8367b586eaa', 50, '{"role":"user","content":"Darker. \u0000 é 🙂"}');
INSERT INTO prefrontal_documents VALUES ('c7125b6c1d76730bb2ea5718a8075ae6', 530, '"Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. "');
INSERT INTO prefrontal_documents VALUES ('21504ed96cebaa1ae0f5153d9fd00e66', 195, '{"id":"rs_df7228df188076df4669c4aeb04f0451","type":"reasoning","status":"completed","summary":[],"content":[{"type":"reasoning_text","text":""}],"encrypted_content":"prefrontal:VG9vIGJyaWdodC4="}');
INSERT INTO prefrontal_documents VALUES ('261fc122308cf0a0aa1bca111a64e6f3', 172, '{"id":"fc_7507848e0d14c0a2e68298c3f50eb3f0","type":"function_call","status":"completed","call_id":"call_9013c7ea2d51bd2813aa8879","name":"dim","arguments":"{\"level\": 4}"}');
INSERT INTO prefrontal_documents VALUES ('411bff513bae3b74d47011823dbb4615', 87, '{"type":"function_call_output","call_id":"call_9013c7ea2d51bd2813aa8879","output":"ok"}');
INSERT INTO prefrontal_documents VALUES ('84e00b5c0f861bf209a2293e764ae456', 185, '{"id":"msg_ebd0137ee0de845a53fa8da177520f3e","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Dimmed.","annotations":[],"logprobs":[]}]}');
INSERT INTO prefrontal_documents VALUES ('f9a48f18299d0b3862b7374b18eb178f', 150, '{"id":"rs_73b44fd79b80e7c1c87c0ecd5c522add","type":"reasoning","status":"completed","summary":[],"content":[{"type":"reasoning_text","text":"Done."}]}');
INSERT INTO prefrontal_documents VALUES ('f4f44df408880d41fd8149c398b804e1', 37, '{"role":"user","content":"Is it on?"}');
INSERT INTO prefrontal_documents VALUES ('5540fb7c0dda8c6acfc0099bdbd58568', 182, '{"id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]}]}');

CREATE TABLE prefrontal_items (
    digest TEXT NOT NULL,
    parent TEXT,
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    document TEXT NOT NULL,
    written_at DOUBLE NOT NULL,
    is_original BOOLEAN NOT NULL,
    PRIMARY KEY (digest),
    FOREIGN KEY(parent) REFERENCES prefrontal_items (digest),
    FOREIGN KEY(document) REFERENCES prefrontal_documents (digest)
);
CREATE INDEX ix_prefrontal_items_document ON prefrontal_items (document);
CREATE INDEX ix_prefrontal_items_id ON prefrontal_items (id);
CREATE INDEX ix_prefrontal_items_parent ON prefrontal_items (parent);
INSERT INTO prefrontal_items VALUES ('e0923ab5d5d5702833a4911b385df5d0', NULL, 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_f42127e1835edbebc5ac538c7f73406b', '58c6b30af7b53f08afbbc8367b586eaa', 1798725293.697498, TRUE);
INSERT INTO prefrontal_items VALUES ('f50499b2af11715cc464e9262919c87a', 'e0923ab5d5d5702833a4911b385df5d0', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'rs_df7228df188076df4669c4aeb04f0451', '21504ed96cebaa1ae0f5153d9fd00e66', 1798725293.7091897, TRUE);
INSERT INTO prefrontal_items VALUES ('d94b7f475e701b45064224cd788c85a7', 'f50499b2af11715cc464e9262919c87a', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'fc_7507848e0d14c0a2e68298c3f50eb3f0', '261fc122308cf0a0aa1bca111a64e6f3', 1798725293.7091897, TRUE);
INSERT INTO prefrontal_items VALUES ('7fcd8b40308643a00ca6d95f92bf350f', 'd94b7f475e701b45064224cd788c85a7', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'fco_50ebb9857ed9b67c69c984d5bf4a13b5', '411bff513bae3b74d47011823dbb4615', 1798725293.7209017, TRUE);
INSERT INTO prefrontal_items VALUES ('a1bffdb79ee8546b3559f01b8f051e91', '7fcd8b40308643a00ca6d95f92bf350f', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'rs_73b44fd79b80e7c1c87c0ecd5c522add', 'f9a48f18299d0b3862b7374b18eb178f', 1798725293.725054, TRUE);
INSERT INTO prefrontal_items VALUES ('f3340567a7e5e20e730744636f102f42', 'a1bffdb79ee8546b3559f01b8f051e91', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_ebd0137ee0de845a53fa8da177520f3e', '84e00b5c0f861bf209a2293e764ae456', 1798725293.725054, TRUE);
INSERT INTO prefrontal_items VALUES ('b541779261e760ea5bacf400b5cf5826', NULL, 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_51951eb7891212297ff0c78e13acfb05', 'f4f44df408880d41fd8149c398b804e1', 1798725293.7369158, FALSE);
INSERT INTO prefrontal_items VALUES ('0ad38d5ae445d8b7e6ea41e7ff11e5dd', 'b541779261e760ea5bacf400b5cf5826', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_b8d1e5e61659b9a2cf9f579909fe9647', '5540fb7c0dda8c6acfc0099bdbd58568', 1798725293.8193333, FALSE);

CREATE TABLE prefrontal_responses (
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    status TEXT NOT NULL,
    background BOOLEAN NOT NULL,
    written_at DOUBLE NOT NULL,
    last_item TEXT,
    output_count INTEGER NOT NULL,
    size BIGINT NOT NULL,
    settings TEXT NOT NULL,
    outcome TEXT NOT NULL,
    PRIMARY KEY (id),
    FOREIGN KEY(last_item) REFERENCES prefrontal_items (digest)
);
CREATE INDEX ix_prefrontal_responses_last_item ON prefrontal_responses (last_item);
CREATE INDEX ix_prefrontal_responses_owner ON prefrontal_responses (owner, written_at);
CREATE INDEX ix_prefrontal_responses_written_at ON prefrontal_responses (written_at);
INSERT INTO prefrontal_responses VALUES ('resp_922b3f775ee92f4202567f989d1ce858', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'completed', FALSE, 1798725293.7091897, 'd94b7f475e701b45064224cd788c85a7', 2, 943, '{"id":"resp_922b3f775ee92f4202567f989d1ce858","object":"response","created_at":1798725293,"model":"HuggingFaceTB/SmolLM3-3B","tools":[{"description":null,"parameters":{"properties":{"level":{"type":"integer"}}},"strict":null,"type":"function","name":"dim"}],"tool_choice":"auto","text":{"format":{"type":"text"}},"metadata":{},"prompt_cache_key":null,"safety_identifier":null,"reasoning":{"effort":null,"summary":null},"max_output_tokens":null,"temperature":0.6,"top_p":0.95,"presence_penalty":0.0,"frequency_penalty":0.0,"background":false,"max_tool_calls":null,"parallel_tool_calls":true,"top_logprobs":0,"previous_response_id":null,"store":true,"service_tier":"default","truncation":"disabled"}', '{"completed_at":1798725293,"error":null,"incomplete_details":null,"usage":{"input_tokens":370,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":27,"output_tokens_details":{"reasoning_tokens":3},"total_tokens":397}}');
INSERT INTO prefrontal_responses VALUES ('resp_df32bc29d156f34189a060c37609b736', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'completed', FALSE, 1798725293.725054, 'f3340567a7e5e20e730744636f102f42', 2, 977, '{"id":"resp_df32bc29d156f34189a060c37609b736","object":"response","created_at":1798725293,"model":"HuggingFaceTB/SmolLM3-3B","tools":[{"description":null,"parameters":{"properties":{"level":{"type":"integer"}}},"strict":null,"type":"function","name":"dim"}],"tool_choice":"auto","text":{"format":{"type":"text"}},"metadata":{},"prompt_cache_key":null,"safety_identifier":null,"reasoning":{"effort":null,"summary":null},"max_output_tokens":null,"temperature":0.6,"top_p":0.95,"presence_penalty":0.0,"frequency_penalty":0.0,"background":false,"max_tool_calls":null,"parallel_tool_calls":true,"top_logprobs":0,"previous_response_id":"resp_922b3f775ee92f4202567f989d1ce858","store":true,"service_tier":"default","truncation":"disabled"}', '{"completed_at":1798725293,"error":null,"incomplete_details":null,"usage":{"input_tokens":413,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":8,"output_tokens_details":{"reasoning_tokens":2},"total_tokens":421}}');
INSERT INTO prefrontal_responses VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'completed', TRUE, 1798725293.8193333, '0ad38d5ae445d8b7e6ea41e7ff11e5dd', 1, 901, '{"id":"resp_c0b89f588844743305a1b67abbb623dc","object":"response","created_at":1798725293,"model":"HuggingFaceTB/SmolLM3-3B","instructions":null,"tools":[],"tool_choice":"auto","text":{"format":{"type":"text"}},"metadata":{},"prompt_cache_key":null,"safety_identifier":null,"reasoning":{"effort":"none","summary":null},"max_output_tokens":null,"temperature":0.6,"top_p":0.95,"presence_penalty":0.0,"frequency_penalty":0.0,"background":true,"max_tool_calls":null,"parallel_tool_calls":true,"top_logprobs":0,"previous_response_id":null,"store":true,"service_tier":"default","truncation":"disabled","conversation":{"id":"conv_654ed33df8a35697fb3a752ff59ebb2d"}}', '{"completed_at":1798725293,"error":null,"incomplete_details":null,"usage":{"input_tokens":16,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":3,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":19}}');

CREATE TABLE prefrontal_long_settings (
    response_id TEXT NOT NULL,
    name TEXT NOT NULL,
    document TEXT NOT NULL,
    PRIMARY KEY (response_id, name),
    FOREIGN KEY(response_id) REFERENCES prefrontal_responses (id),
    FOREIGN KEY(document) REFERENCES prefrontal_documents (digest)
);
CREATE INDEX ix_prefrontal_long_settings_document ON prefrontal_long_settings (document);
INSERT INTO prefrontal_long_settings VALUES ('resp_922b3f775ee92f4202567f989d1ce858', 'instructions', 'c7125b6c1d76730bb2ea5718a8075ae6');
INSERT INTO prefrontal_long_settings VALUES ('resp_df32bc29d156f34189a060c37609b736', 'instructions', 'c7125b6c1d76730bb2ea5718a8075ae6');

CREATE TABLE prefrontal_leases (
    response_id TEXT NOT NULL,
    renewals BIGINT NOT NULL,
    PRIMARY KEY (response_id),
    FOREIGN KEY(response_id) REFERENCES prefrontal_responses (id)
);

CREATE TABLE prefrontal_events (
    response_id TEXT NOT NULL,
    last_number BIGINT NOT NULL,
    size BIGINT NOT NULL,
    lines TEXT NOT NULL,
    further_parts INTEGER NOT NULL,
    PRIMARY KEY (response_id, last_number),
    FOREIGN KEY(response_id) REFERENCES prefrontal_responses (id)
);
INSERT INTO prefrontal_events VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 1, 324, '{"type":"response.created","response":{"status":"queued","completed_at":null,"error":null,"incomplete_details":null,"output":[],"usage":null},"sequence_number":0}
{"type":"response.queued","response":{"status":"queued","completed_at":null,"error":null,"incomplete_details":null,"output":[],"usage":null},"sequence_number":1}', 0);
INSERT INTO prefrontal_events VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 3, 371, '{"type":"response.in_progress","response":{"status":"in_progress","completed_at":null,"error":null,"incomplete_details":null,"output":[],"usage":null},"sequence_number":2}
{"type":"response.output_item.added","output_index":0,"item":{"id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","type":"message","status":"in_progress","role":"assistant","content":[]},"sequence_number":3}', 0);
INSERT INTO prefrontal_events VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 5, 384, '{"type":"response.content_part.added","item_id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","output_index":0,"content_index":0,"part":{"type":"output_text","text":"","annotations":[],"logprobs":[]},"sequence_number":4}
{"type":"response.output_text.delta","item_id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","output_index":0,"content_index":0,"logprobs":[],"delta":"Yes.","sequence_number":5}', 0);
INSERT INTO prefrontal_events VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 7, 385, '{"type":"response.output_text.done","item_id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","output_index":0,"content_index":0,"text":"Yes.","logprobs":[],"sequence_number":6}
{"type":"response.content_part.done","item_id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","output_index":0,"content_index":0,"part":{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]},"sequence_number":7}', 0);
INSERT INTO prefrontal_events VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 8, 263, '{"type":"response.output_item.done","output_index":0,"item":{"id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]}]},"sequence_number":8}', 0);
INSERT INTO prefrontal_events VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 9, 400, '{"type":"response.completed","response":{"status":"completed","completed_at":1798725293,"error":null,"incomplete_details":null,"output":[{"id":"msg_b8d1e5e61659b9a2cf9f579909fe9647","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":16,"input_tokens_details":{"cached_tokens":0,"cache_wri', 1);

CREATE TABLE prefrontal_event_parts (
    response_id TEXT NOT NULL,
    last_number BIGINT NOT NULL,
    part INTEGER NOT NULL,
    size BIGINT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (response_id, last_number, part),
    FOREIGN KEY(response_id) REFERENCES prefrontal_responses (id)
);
INSERT INTO prefrontal_event_parts VALUES ('resp_c0b89f588844743305a1b67abbb623dc', 9, 1, 119, 'te_tokens":0},"output_tokens":3,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":19}},"sequence_number":9}');

CREATE TABLE prefrontal_conversations (
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    written_at DOUBLE NOT NULL,
    size BIGINT NOT NULL,
    metadata TEXT NOT NULL,
    PRIMARY KEY (id)
);
CREATE INDEX ix_prefrontal_conversations_owner ON prefrontal_conversations (owner, written_at);
CREATE INDEX ix_prefrontal_conversations_written_at ON prefrontal_conversations (written_at);
INSERT INTO prefrontal_conversations VALUES ('conv_654ed33df8a35697fb3a752ff59ebb2d', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 1798725293, 1798725293.8193333, 16, '{"room":"porch"}');

CREATE TABLE prefrontal_conversation_items (
    conversation_id TEXT NOT NULL,
    position BIGINT NOT NULL,
    id TEXT NOT NULL,
    document TEXT NOT NULL,
    is_original BOOLEAN NOT NULL,
    PRIMARY KEY (conversation_id, position),
    FOREIGN KEY(conversation_id) REFERENCES prefrontal_conversations (id),
    FOREIGN KEY(document) REFERENCES prefrontal_documents (digest)
);
CREATE INDEX ix_prefrontal_conversation_items_document ON prefrontal_conversation_items (document);
CREATE UNIQUE INDEX ix_prefrontal_conversation_items_id ON prefrontal_conversation_items (id, conversation_id);
INSERT INTO prefrontal_conversation_items VALUES ('conv_654ed33df8a35697fb3a752ff59ebb2d', 1, 'msg_51951eb7891212297ff0c78e13acfb05', 'f4f44df408880d41fd8149c398b804e1', TRUE);
INSERT INTO prefrontal_conversation_items VALUES ('conv_654ed33df8a35697fb3a752ff59ebb2d', 2, 'msg_b8d1e5e61659b9a2cf9f579909fe9647', '5540fb7c0dda8c6acfc0099bdbd58568', TRUE);

CREATE TABLE prefrontal_size_changes (
    id INTEGER NOT NULL,
    owner TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    PRIMARY KEY (id)
);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 3150);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 1440);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 2392);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 1407);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 316);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 2592);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 2603);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 2371);
INSERT INTO prefrontal_size_changes (owner, bytes) VALUES ('d0f7dc6dc109c2b9c7f851439ec7d37f', 1262);

CREATE TABLE prefrontal_rollouts (
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    written_at DOUBLE NOT NULL,
    PRIMARY KEY (id)
);
CREATE INDEX ix_prefrontal_rollouts_owner ON prefrontal_rollouts (owner, written_at);
CREATE INDEX ix_prefrontal_rollouts_written_at ON prefrontal_rollouts (written_at);
INSERT INTO prefrontal_rollouts VALUES ('5e630b1c7897589a096683a14a923efd-0', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 1798781874.0339808);

CREATE TABLE prefrontal_turns (
    id TEXT NOT NULL,
    rollout_id TEXT NOT NULL,
    parent_id TEXT,
    written_at DOUBLE NOT NULL,
    size BIGINT NOT NULL,
    place TEXT NOT NULL,
    clues BLOB NOT NULL,
    digest TEXT NOT NULL,
    length INTEGER NOT NULL,
    reply_length INTEGER NOT NULL,
    has_ended BOOLEAN NOT NULL,
    tail BLOB,
    tokens BLOB NOT NULL,
    PRIMARY KEY (id),
    FOREIGN KEY(rollout_id) REFERENCES prefrontal_rollouts (id)
);
CREATE INDEX ix_prefrontal_turns_place ON prefrontal_turns (place, written_at);
CREATE INDEX ix_prefrontal_turns_rollout_id ON prefrontal_turns (rollout_id);
INSERT INTO prefrontal_turns VALUES ('5e630b1c7897589a096683a14a923efd-0', '5e630b1c7897589a096683a14a923efd-0', NULL, 1798781873.999262, 236, '2a2e8d83f64d29952a3983482d59fb90', X'6e72d95cb4b4fe16cb7e24da39ba5b9b0000000000000000', 'cc1377d1b6a8932dc190bb7347a24048', 53, 31, true, NULL, X'0bf40100a5230000c6000000521401001701000078c500000d0000000cf40100c60000000bf4010072030000c6000000c04c0000b1010000ce0f0000a86f00000d0000000cf40100c60000000bf401006f310100c600000002f40100270000004c0000000d00000003f401000ff40100c60000009a1300008a310000440000001a0300004a0100004f0000004c010000010000000b0000004a01000063030000840f0000d90401001a030000dc0000009a1300004d0000001a030000dc00000011000000ac0d0000c600000010f401000cf40100');
INSERT INTO prefrontal_turns VALUES ('ee2b38937ba7010e6aa6296f29b0c602-0', '5e630b1c7897589a096683a14a923efd-0', '5e630b1c7897589a096683a14a923efd-0', 1798781874.0339808, 126, '45fc6c368db4f14ceef3d770022b4d09', X'6e72d95cb4b4fe16cb7e24da39ba5b9b0000000000000000000000000000000000000000000000000000000000000000', 'cb0748075e2e4b98e9508b719f9eb947', 67, 3, false, X'3c7c696d5f73746172747c3e617373697374616e740a', X'c60000000bf4010072030000c6000000f74500000d0000000cf40100c60000000bf401006f310100c600000085080000dc0000001d010000');
