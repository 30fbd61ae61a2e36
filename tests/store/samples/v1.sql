-- A store of format 1, as a server wrote it for the key of tests/support/client.py named ada.
-- v1.json has what that server answered. It is SQLite's SQL: PostgreSQL's differs in two types.

CREATE TABLE prefrontal_version (
    version_num VARCHAR(32) NOT NULL,
    CONSTRAINT prefrontal_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO prefrontal_version VALUES ('1');

CREATE TABLE prefrontal_documents (
    digest TEXT NOT NULL,
    size BIGINT NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (digest)
);
INSERT INTO prefrontal_documents VALUES ('58c6b30af7b53f08afbbc8367b586eaa', 50, '{"role":"user","content":"Darker. \u0000 é 🙂"}');
INSERT INTO prefrontal_documents VALUES ('c7125b6c1d76730bb2ea5718a8075ae6', 530, '"Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. Mind the lamps. "');
INSERT INTO prefrontal_documents VALUES ('6b3947c02edaa813b773e5c7bfeeb056', 195, '{"id":"rs_6b91830e5626222cab0e390a30da8197","type":"reasoning","status":"completed","summary":[],"content":[{"type":"reasoning_text","text":""}],"encrypted_content":"prefrontal:VG9vIGJyaWdodC4="}');
INSERT INTO prefrontal_documents VALUES ('9a9e821a4d9f7cbf4178adb4e11ee0b8', 172, '{"id":"fc_d94b912fbcc94a9ee8cc0e58ce653090","type":"function_call","status":"completed","call_id":"call_c04b31f3e62b542c39a2d8ca","name":"dim","arguments":"{\"level\": 4}"}');
INSERT INTO prefrontal_documents VALUES ('9c1519fa041b4a6e364a7b400a95e081', 87, '{"type":"function_call_output","call_id":"call_c04b31f3e62b542c39a2d8ca","output":"ok"}');
INSERT INTO prefrontal_documents VALUES ('e7be5cd9d5c1027aa5962cb7c76690c6', 150, '{"id":"rs_522fd2b75a4e7dd3d2d74879c211e629","type":"reasoning","status":"completed","summary":[],"content":[{"type":"reasoning_text","text":"Done."}]}');
INSERT INTO prefrontal_documents VALUES ('f76453eb1c7b3352f206d7bc515e64b1', 185, '{"id":"msg_9a7a13684bfa5e906a6863bb18f553a2","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Dimmed.","annotations":[],"logprobs":[]}]}');
INSERT INTO prefrontal_documents VALUES ('f4f44df408880d41fd8149c398b804e1', 37, '{"role":"user","content":"Is it on?"}');
INSERT INTO prefrontal_documents VALUES ('798cc49478932eb6178d1acbf2bdc3ec', 182, '{"id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]}]}');

CREATE TABLE prefrontal_items (
    digest TEXT NOT NULL,
    parent TEXT,
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    document TEXT NOT NULL,
    written_at DOUBLE NOT NULL,
    PRIMARY KEY (digest),
    FOREIGN KEY(parent) REFERENCES prefrontal_items (digest),
    FOREIGN KEY(document) REFERENCES prefrontal_documents (digest)
);
CREATE INDEX ix_prefrontal_items_parent ON prefrontal_items (parent);
CREATE INDEX ix_prefrontal_items_id ON prefrontal_items (id);
CREATE INDEX ix_prefrontal_items_document ON prefrontal_items (document);
INSERT INTO prefrontal_items VALUES ('e0923ab5d5d5702833a4911b385df5d0', NULL, 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_53b51e792815891bba24a6e7e6514173', '58c6b30af7b53f08afbbc8367b586eaa', 1798270461.100458);
INSERT INTO prefrontal_items VALUES ('38d31301032780a7df7e6661c9096898', 'e0923ab5d5d5702833a4911b385df5d0', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'rs_6b91830e5626222cab0e390a30da8197', '6b3947c02edaa813b773e5c7bfeeb056', 1798270461.1681087);
INSERT INTO prefrontal_items VALUES ('4bafdc5a7a6de58e2dfb429d7f86da73', '38d31301032780a7df7e6661c9096898', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'fc_d94b912fbcc94a9ee8cc0e58ce653090', '9a9e821a4d9f7cbf4178adb4e11ee0b8', 1798270461.1681087);
INSERT INTO prefrontal_items VALUES ('1e6322e7309f21f316d88a0af408d9bb', '4bafdc5a7a6de58e2dfb429d7f86da73', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'fco_8d87a6470a5df34d4090639847699c5a', '9c1519fa041b4a6e364a7b400a95e081', 1798270461.2517521);
INSERT INTO prefrontal_items VALUES ('7084f711da5b1c6153672a9bb67773c7', '1e6322e7309f21f316d88a0af408d9bb', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'rs_522fd2b75a4e7dd3d2d74879c211e629', 'e7be5cd9d5c1027aa5962cb7c76690c6', 1798270461.2945733);
INSERT INTO prefrontal_items VALUES ('fff9dec19e4c26280d2d24132eef399d', '7084f711da5b1c6153672a9bb67773c7', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_9a7a13684bfa5e906a6863bb18f553a2', 'f76453eb1c7b3352f206d7bc515e64b1', 1798270461.2945733);
INSERT INTO prefrontal_items VALUES ('62ea959e828630e9f818d50eada12389', NULL, 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_e027fec509c85f578efef94c5c3c279b', 'f4f44df408880d41fd8149c398b804e1', 1798270461.365678);
INSERT INTO prefrontal_items VALUES ('1e64c979f164f74a372e872302225c73', '62ea959e828630e9f818d50eada12389', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'msg_f2d2ef174613c38673b2bf3e4aee2d8b', '798cc49478932eb6178d1acbf2bdc3ec', 1798270461.4157944);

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
CREATE INDEX ix_prefrontal_responses_written_at ON prefrontal_responses (written_at);
CREATE INDEX ix_prefrontal_responses_last_item ON prefrontal_responses (last_item);
INSERT INTO prefrontal_responses VALUES ('resp_ce36c2c357e477b7b4cfc8168a6daaf2', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'completed', FALSE, 1798270461.1681087, '4bafdc5a7a6de58e2dfb429d7f86da73', 2, 956, '{"id":"resp_ce36c2c357e477b7b4cfc8168a6daaf2","object":"response","created_at":1798270461,"model":"HuggingFaceTB/SmolLM3-3B","tools":[{"description":null,"parameters":{"properties":{"level":{"type":"integer"}}},"strict":null,"type":"function","name":"dim"}],"tool_choice":"auto","text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"max_output_tokens":null,"temperature":0.6,"top_p":0.95,"presence_penalty":0.0,"frequency_penalty":0.0,"background":false,"max_tool_calls":null,"metadata":{"room":"hall"},"parallel_tool_calls":true,"prompt_cache_key":null,"safety_identifier":null,"top_logprobs":0,"previous_response_id":null,"store":true,"service_tier":"default","truncation":"disabled"}', '{"completed_at":1798270461,"error":null,"incomplete_details":null,"usage":{"input_tokens":370,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":26,"output_tokens_details":{"reasoning_tokens":3},"total_tokens":396}}');
INSERT INTO prefrontal_responses VALUES ('resp_56bba7fe828c8ebf60f76a9a8702bae1', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'completed', FALSE, 1798270461.2945733, 'fff9dec19e4c26280d2d24132eef399d', 2, 977, '{"id":"resp_56bba7fe828c8ebf60f76a9a8702bae1","object":"response","created_at":1798270461,"model":"HuggingFaceTB/SmolLM3-3B","tools":[{"description":null,"parameters":{"properties":{"level":{"type":"integer"}}},"strict":null,"type":"function","name":"dim"}],"tool_choice":"auto","text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"max_output_tokens":null,"temperature":0.6,"top_p":0.95,"presence_penalty":0.0,"frequency_penalty":0.0,"background":false,"max_tool_calls":null,"metadata":{},"parallel_tool_calls":true,"prompt_cache_key":null,"safety_identifier":null,"top_logprobs":0,"previous_response_id":"resp_ce36c2c357e477b7b4cfc8168a6daaf2","store":true,"service_tier":"default","truncation":"disabled"}', '{"completed_at":1798270461,"error":null,"incomplete_details":null,"usage":{"input_tokens":413,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":7,"output_tokens_details":{"reasoning_tokens":2},"total_tokens":420}}');
INSERT INTO prefrontal_responses VALUES ('resp_51f4cd233ffa8fe878798dba6dba9871', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 'completed', TRUE, 1798270461.4157944, '1e64c979f164f74a372e872302225c73', 1, 899, '{"id":"resp_51f4cd233ffa8fe878798dba6dba9871","object":"response","created_at":1798270461,"model":"HuggingFaceTB/SmolLM3-3B","instructions":null,"tools":[],"tool_choice":"auto","text":{"format":{"type":"text"}},"reasoning":{"effort":null,"summary":null},"max_output_tokens":null,"temperature":0.6,"top_p":0.95,"presence_penalty":0.0,"frequency_penalty":0.0,"background":true,"max_tool_calls":null,"metadata":{},"parallel_tool_calls":true,"prompt_cache_key":null,"safety_identifier":null,"top_logprobs":0,"previous_response_id":null,"store":true,"service_tier":"default","truncation":"disabled","conversation":{"id":"conv_d651a1969191ac3bf64333ad5a264596"}}', '{"completed_at":1798270461,"error":null,"incomplete_details":null,"usage":{"input_tokens":14,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":18}}');

CREATE TABLE prefrontal_long_settings (
    response_id TEXT NOT NULL,
    name TEXT NOT NULL,
    document TEXT NOT NULL,
    PRIMARY KEY (response_id, name),
    FOREIGN KEY(response_id) REFERENCES prefrontal_responses (id),
    FOREIGN KEY(document) REFERENCES prefrontal_documents (digest)
);
CREATE INDEX ix_prefrontal_long_settings_document ON prefrontal_long_settings (document);
INSERT INTO prefrontal_long_settings VALUES ('resp_ce36c2c357e477b7b4cfc8168a6daaf2', 'instructions', 'c7125b6c1d76730bb2ea5718a8075ae6');
INSERT INTO prefrontal_long_settings VALUES ('resp_56bba7fe828c8ebf60f76a9a8702bae1', 'instructions', 'c7125b6c1d76730bb2ea5718a8075ae6');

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
    PRIMARY KEY (response_id, last_number),
    FOREIGN KEY(response_id) REFERENCES prefrontal_responses (id)
);
INSERT INTO prefrontal_events VALUES ('resp_51f4cd233ffa8fe878798dba6dba9871', 1, 324, '{"type":"response.created","response":{"status":"queued","completed_at":null,"error":null,"incomplete_details":null,"output":[],"usage":null},"sequence_number":0}
{"type":"response.queued","response":{"status":"queued","completed_at":null,"error":null,"incomplete_details":null,"output":[],"usage":null},"sequence_number":1}');
INSERT INTO prefrontal_events VALUES ('resp_51f4cd233ffa8fe878798dba6dba9871', 8, 1406, '{"type":"response.in_progress","response":{"status":"in_progress","completed_at":null,"error":null,"incomplete_details":null,"output":[],"usage":null},"sequence_number":2}
{"type":"response.output_item.added","output_index":0,"item":{"id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","type":"message","status":"in_progress","role":"assistant","content":[]},"sequence_number":3}
{"type":"response.content_part.added","item_id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","output_index":0,"content_index":0,"part":{"type":"output_text","text":"","annotations":[],"logprobs":[]},"sequence_number":4}
{"type":"response.output_text.delta","item_id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","output_index":0,"content_index":0,"logprobs":[],"delta":"Yes.","sequence_number":5}
{"type":"response.output_text.done","item_id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","output_index":0,"content_index":0,"text":"Yes.","logprobs":[],"sequence_number":6}
{"type":"response.content_part.done","item_id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","output_index":0,"content_index":0,"part":{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]},"sequence_number":7}
{"type":"response.output_item.done","output_index":0,"item":{"id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]}]},"sequence_number":8}');
INSERT INTO prefrontal_events VALUES ('resp_51f4cd233ffa8fe878798dba6dba9871', 9, 519, '{"type":"response.completed","response":{"status":"completed","completed_at":1798270461,"error":null,"incomplete_details":null,"output":[{"id":"msg_f2d2ef174613c38673b2bf3e4aee2d8b","type":"message","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Yes.","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":14,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":18}},"sequence_number":9}');

CREATE TABLE prefrontal_conversations (
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    written_at DOUBLE NOT NULL,
    size BIGINT NOT NULL,
    metadata TEXT NOT NULL,
    PRIMARY KEY (id)
);
CREATE INDEX ix_prefrontal_conversations_written_at ON prefrontal_conversations (written_at);
INSERT INTO prefrontal_conversations VALUES ('conv_d651a1969191ac3bf64333ad5a264596', 'd0f7dc6dc109c2b9c7f851439ec7d37f', 1798270461, 1798270461.4157944, 16, '{"room":"porch"}');

CREATE TABLE prefrontal_conversation_items (
    conversation_id TEXT NOT NULL,
    position BIGINT NOT NULL,
    id TEXT NOT NULL,
    document TEXT NOT NULL,
    PRIMARY KEY (conversation_id, position),
    FOREIGN KEY(conversation_id) REFERENCES prefrontal_conversations (id),
    FOREIGN KEY(document) REFERENCES prefrontal_documents (digest)
);
CREATE UNIQUE INDEX ix_prefrontal_conversation_items_id ON prefrontal_conversation_items (id, conversation_id);
CREATE INDEX ix_prefrontal_conversation_items_document ON prefrontal_conversation_items (document);
INSERT INTO prefrontal_conversation_items VALUES ('conv_d651a1969191ac3bf64333ad5a264596', 1, 'msg_e027fec509c85f578efef94c5c3c279b', 'f4f44df408880d41fd8149c398b804e1');
INSERT INTO prefrontal_conversation_items VALUES ('conv_d651a1969191ac3bf64333ad5a264596', 2, 'msg_f2d2ef174613c38673b2bf3e4aee2d8b', '798cc49478932eb6178d1acbf2bdc3ec');

CREATE TABLE prefrontal_size_changes (
    id INTEGER NOT NULL PRIMARY KEY,
    bytes BIGINT NOT NULL
);
INSERT INTO prefrontal_size_changes (bytes) VALUES (3163);
INSERT INTO prefrontal_size_changes (bytes) VALUES (1440);
INSERT INTO prefrontal_size_changes (bytes) VALUES (2392);
INSERT INTO prefrontal_size_changes (bytes) VALUES (1407);
INSERT INTO prefrontal_size_changes (bytes) VALUES (953);
INSERT INTO prefrontal_size_changes (bytes) VALUES (2253);
INSERT INTO prefrontal_size_changes (bytes) VALUES (1706);
INSERT INTO prefrontal_size_changes (bytes) VALUES (1771);
