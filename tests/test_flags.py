import pytest

from app.errors import StartupError
from app.flags import parse_serve_flags


def parse(line):
    return parse_serve_flags(line.split())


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


@pytest.mark.parametrize(
    ("line", "cause"),
    [("m --port http", "--port"), ("m --effort-budgets {", "--effort-budgets"), ("", "Name a model")],
)
def test_a_bad_value_is_one_line(line, cause):
    with pytest.raises(StartupError, match=cause):
        parse(line)
