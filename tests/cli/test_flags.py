import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from app.cli.flags import parse_serve_flags
from app.errors import StartupError
from parsers import choose_family, get_family

IPV6_ORIGINS = ["http://[::1]:3", "http://a"]


def parse(line):
    return parse_serve_flags(shlex.split(line))


def test_a_vllm_command_line_splits_into_ours_and_the_engines():
    settings, engine = parse(
        "m --max_model_len 9 --port=81 -tp 2 --served_model_name a b --enable-auto-tool-choice "
        "--tool-call-parser hermes --disable-uvicorn-access-log --hf-overrides.rope_theta 5 --enforce-eager"
    )
    assert engine == [
        "m",
        "--max-model-len",
        "9",
        "-tp",
        "2",
        "--hf-overrides.rope_theta",
        "5",
        "--enforce-eager",
    ]
    assert (settings.port, settings.served_model_name, settings.access_log) == (81, ["a", "b"], False)
    assert (settings.host, settings.tool_call_parser) == ("127.0.0.1", "hermes")


def test_a_flag_wins_over_its_variable(monkeypatch):
    for name, value in {"PORT": "1", "HOST": "::", "API_KEY": "a, b", "MODEL": "m", "DEVICE": ""}.items():
        monkeypatch.setenv(f"PREFRONTAL_{name}", value)
    settings, _ = parse("--port 2")
    assert (settings.port, settings.host, settings.api_key, settings.device) == (2, "::", ["a", "b"], "auto")


def test_a_kubernetes_service_link_is_not_a_port(monkeypatch):
    monkeypatch.setenv("PREFRONTAL_PORT", "tcp://10.0.0.1:80")
    assert parse("m")[0].port == 8000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file(tmp_path, encoding):
    lines = ["port: 5", "host: h", "max_num_seqs: 3", "enforce-eager: true", "default-thinking: off"]
    lines += ["default-chat-template-kwargs: {a: 1}", "served-model-name: [x, y]"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    settings, engine = parse(f"m --config {tmp_path}/c.yaml --port 6")
    assert (settings.port, settings.host, settings.default_thinking) == (6, "h", "off")
    assert (settings.default_chat_template_kwargs, settings.served_model_name) == ({"a": 1}, ["x", "y"])
    assert engine == ["m", "--max-num-seqs", "3", "--enforce-eager"]


def parse_with_file(tmp_path, text, line="m"):
    (tmp_path / "c.yaml").write_text(text)
    return parse(f"{line} --config={tmp_path}/c.yaml")


def test_a_config_file_takes_every_spelling(tmp_path, capsys):
    text = """
        model: m
        max_num_queued_tokens: 100k
        default-chat-template-kwargs.enable_thinking: false
        default-chat-template-kwargs.names: [a, b]
        disable-uvicorn-access-log: true
        enable-prompt-tokens-details: false
        api-key: [-a b]
        no-enable-prefix-caching: true
        enable-chunked-prefill: false
        disable-log-stats: false
        grpc: false
        tensor-parallel: 2
        max-model-len: -1
        hf-token: true
        revision:
    """
    settings, engine = parse_with_file(tmp_path, text, line="")
    assert (settings.model, settings.max_num_queued_tokens, settings.access_log) == ("m", 100_000, False)
    assert settings.default_chat_template_kwargs == {"enable_thinking": False, "names": ["a", "b"]}
    assert settings.api_key == ["-a b"]
    assert " ".join(engine) == (
        "--no-enable-prefix-caching --no-enable-chunked-prefill --tensor-parallel-size 2 "
        "--max-model-len=-1 --hf-token"
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("prefrontal: --no-enable-prompt-tokens-details has no effect: ")


def test_the_command_line_replaces_the_file_under_any_spelling(tmp_path):
    text = "api-server-count: 2\nenable-trace-replay: true\napi-key: [a]\ncompilation-config.mode: 3\n"
    settings, engine = parse_with_file(tmp_path, text, "m -asc 3 --disable-trace-replay --api_key b -cc {}")
    assert (settings.api_server_count, settings.api_key, engine) == (3, ["b"], ["m", "-cc", "{}"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tool-server: demo", "--tool-server is not supported"),
        ("enable-prefix-cachng: false", "--config: .*Did you mean --enable-prefix-caching"),
        ("enforce-eager: 1", "--enforce-eager takes no value"),
        ("port: [1, 2]", "--port takes one value"),
        ("config: other.yaml", "can't name another"),
        ("- port", "must map flags to values"),
    ],
)
def test_a_bad_file_is_one_line(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        parse_with_file(tmp_path, text)


@pytest.mark.parametrize(
    ("line", "setting", "value"),
    [
        ("m --enable-uvicorn-access-log", "access_log", True),
        ("m --disable-uvicorn-access-log --access-log", "access_log", True),
        ("m --no-access-log --no-disable-uvicorn-access-log", "access_log", True),
        ("m --log-error-stack", "log_tracebacks", True),
        ("m --log-tracebacks --no-log-error-stack", "log_tracebacks", False),
        ("m --api-server-count 0", "headless", True),
        ("m --headless --no-headless", "headless", False),
        ("m --max-body-bytes 2M", "max_body_bytes", 2**21),
        ("m --max-num-queued-reqs None --tool-strict-level ''", "max_num_queued_reqs", 4096),
        ("m --effort-budgets.high 16k", "effort_budgets", {"high": 16000}),
        ("m --api-key a --api-key None", "api_key", ["a", "None"]),
        ("m --api-key-file None", "api_key_file", "None"),
        ("m --api-key=-a=b", "api_key", ["-a=b"]),
        ("m --chat-template '- {{ a }}=b'", "chat_template", "- {{ a }}=b"),
        ("m --structured-outputs-config.reasoning_parser qwen3", "reasoning_parser", "qwen3"),
        ("m --default-chat-template-kwargs.rule=--", "default_chat_template_kwargs", {"rule": "--"}),
        ("--port 1 m", "port", 1),
        ("""m --allowed-origins '["http://[::1]:3", "http://a"]'""", "allowed_origins", IPV6_ORIGINS),
        ("""m --allowed-origins "['http://[::1]:3']" '["http://a"]'""", "allowed_origins", IPV6_ORIGINS),
        ("m --allowed-origins [http://[::1]:3, http://a]", "allowed_origins", IPV6_ORIGINS),
        ("m --allowed-hosts [::1]:3 a", "allowed_hosts", ["[::1]:3", "a"]),
        ("""m --allowed-hosts '["[::1]"]'""", "allowed_hosts", ["[::1]"]),
    ],
)
def test_other_ways_to_give_a_setting(line, setting, value):
    settings, engine = parse(line)
    assert (getattr(settings, setting), engine) == (value, ["m"])


@pytest.mark.parametrize(
    "words",
    [
        "--enable-prompt-embeds",
        "--enable-mm-embeds",
        """--aux-output-config '{"object_key_prefix": "run"}'""",
        "--enable-elastic-ep",
        "--fault-tolerance-config {}",
        "--default-mm-loras.image /adapter",
        "--no-enable-trace-replay --enable-trace-replay",
    ],
)
def test_a_flag_for_a_feature_that_is_missing_stops_the_start(words):
    with pytest.raises(StartupError, match="is not supported"):
        parse(f"m {words}")


@pytest.mark.parametrize(
    "words",
    [
        "--enable-prompt-embeds --no-enable-prompt-embeds",
        """--aux-output-config '{"object_key_prefix": null}'""",
        "--fault-tolerance-config None",
        "--default-mm-loras {}",
        "--fingerprint-mode none",
    ],
)
def test_such_a_flag_is_harmless_when_it_asks_for_nothing(words):
    assert parse(f"m {words}")[1] == ["m"]


@pytest.mark.parametrize("flag", ["--default-chat-template-kwargs", "-cc", "--structured-outputs-config"])
def test_an_object_that_its_dotted_keys_replace_gets_a_line(flag, capsys):
    settings, engine = parse(f"""m {flag} '{{"reasoning_parser": "SECRET"}}' {flag}.backend 2""")
    (line,) = capsys.readouterr().err.splitlines()
    assert "is given whole and by key" in line
    assert "SECRET" not in f"{line} {settings} {engine}"
    assert settings.default_chat_template_kwargs == {"backend": 2} or engine[-1] == "2"


def test_keys_after_different_spellings_of_a_flag_are_all_kept():
    _, engine = parse("m -cc.mode 3 --compilation-config.backend eager")
    assert engine == ["m", "--compilation-config.mode", "3", "--compilation-config.backend", "eager"]


def test_each_key_of_a_json_flag_goes_its_own_way(capsys):
    config = '{"backend": "guidance", "reasoning_parser": "qwen3", "enable_in_reasoning": true}'
    settings, engine = parse(f"m --structured-outputs-config '{config}'")
    assert settings.reasoning_parser == "qwen3"
    assert engine == ["m", "--structured-outputs-config.backend", '"guidance"']
    assert "--structured-outputs-config.enable_in_reasoning isn't needed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --port http", "--port"),
        ("m --effort-budgets {", "--effort-budgets"),
        ("", "Name a model"),
        ("--dtype half", "Name a model"),
        ("m --max-model-length 9", "Did you mean --max-model-len"),
        ("m --swap-space 4", "--swap-space is not a flag of Prefrontal or of vLLM"),
        ("m --omni", "vLLM-Omni"),
        ("m --trust-re", "--trust-re is ambiguous: it begins --trust-remote-code, --trust-request"),
        ("m --answer-res 4", "--answer-res is not a flag"),
        ("m --chat-tmplate='a b'", "Did you mean --chat-template"),
        ("--swap-space 4 m", "--swap-space is not a flag"),
        ("m -1.2.3", "-1 is not a flag"),
        ("m -=", "a word too many"),
        ("m n", "a word too many after the model's name"),
        ("m --max-num 4", "--max-num is ambiguous"),
        ("m --dtype --seed 1", "--dtype takes one value"),
        ("m --api-key", "--api-key takes one value or more"),
        ("m --enforce-eager=false", "--no-enforce-eager turns it off"),
        ("m --enforce-eager true", "a word too many after --enforce-eager"),
        ("m --port.a 1", "--port is not a JSON object"),
        ("m --max-num-queued-tokens 1.5K", "--max-num-queued-tokens"),
        ("m --structured-outputs-config [", "takes a JSON object"),
        ("m -dpm", "-dpm is not supported: a server has one port"),
        ("m --mm-tensor-refs-config.a 1", "--mm-tensor-refs-config is not supported"),
        ("m --config a --config b", "only once"),
    ],
)
def test_a_bad_value_is_one_line(line, cause):
    with pytest.raises(StartupError, match=cause):
        parse(line)


@pytest.mark.parametrize(
    "line",
    [
        "m --hf-token a SECRET",
        "m --api-kye=SECRET",
        "m --tool-server SECRET",
        "m --api-key -SECRET",
        "m --api=SECRET",
        "m -=SECRET",
        "m --enforce-eager=SECRET",
    ],
)
def test_no_error_quotes_a_value(line):
    with pytest.raises(StartupError) as error:
        parse(line)
    assert "SECRET" not in str(error.value)


def test_the_plug_in_of_another_platform_judges_unknown_flags(monkeypatch):
    monkeypatch.setattr("app.cli.command_line.entry_points", lambda group: [SimpleNamespace(name="acme")])
    assert parse("m --acme_cores 1 2 --acme-fast --port 1")[1] == [
        "m",
        "--acme-cores",
        "1",
        "2",
        "--acme-fast",
    ]


@pytest.mark.parametrize("name", ["nano_v3", "super_v3"])
def test_a_plug_in_whose_format_is_known_is_left_out(name, capsys):
    settings, engine = parse(f"m --reasoning-parser-plugin p.py --reasoning-parser {name}")
    family = get_family("nemotron_v3")
    assert (choose_family(family, settings.reasoning_parser, None), engine) == (family, ["m"])
    assert "--reasoning-parser-plugin isn't needed" in capsys.readouterr().err


def test_another_plug_in_needs_a_template_that_shows_its_format(capsys):
    line = "m --tool-parser-plugin t.py --tool-call-parser acme --reasoning-parser-plugin r.py"
    settings, _ = parse(f"{line} --reasoning-parser acme_think")
    names = settings.reasoning_parser, settings.tool_call_parser
    said = capsys.readouterr().err
    assert "the format of acme is read from the chat template" in said
    assert "the format of acme_think is read from the chat template" in said
    assert choose_family(get_family("hermes"), *names) is get_family("hermes")
    with pytest.raises(LookupError, match="--tool-parser-plugin is not supported"):
        choose_family(get_family("think"), *names)
    with pytest.raises(LookupError, match="--reasoning-parser-plugin is not supported"):
        choose_family(get_family("llama3_json"), *names)


def test_deepseek_v3_is_what_the_docs_say():
    for name in ("deepseek_v31", "deepseek_v32"):
        assert choose_family(get_family(name), "deepseek_v3", None) is get_family(name)
    assert choose_family(None, "deepseek_v3", None).thinking == get_family("deepseek_v32").thinking
    assert choose_family(get_family("hermes"), "deepseek_v3", None).thinking == get_family("hermes").thinking


def test_help_and_errors_import_no_vllm():
    script = """if True:
        import sys
        from app.cli import main
        for line in ("--help", "--help=grpc", "m --grpc", "m --tensor-paralel-size 2", "m --port http"):
            sys.argv[1:] = ["serve", *line.split()]
            main()
        assert not {"vllm", "torch", "transformers"} & sys.modules.keys()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--answer-reserve TOKENS" in done.stdout
    assert "--grpc-port\n    not supported: only HTTP is served." in done.stdout
    assert len(done.stderr.splitlines()) == 3
