import json
import os
import shutil
from pathlib import Path

import pytest

from app.cli.flags import parse_serve_flags
from tests.deploy.chart import ALERTS, DOCKER
from tests.support.binaries import run


@pytest.fixture(scope="module")
def services():
    env = {"PATH": os.environ["PATH"], "MODEL": "Qwen/Qwen3-8B", "ARGS": "--max-n 2 --max-model-len 4096"}
    env["PREFRONTAL_STORE"] = "/store/responses.db"
    text = run("docker-compose", "--file", DOCKER / "compose.yaml", "config", "--format", "json", env=env)
    return json.loads(text)["services"]


def test_the_model_and_flags_reach_the_server(services):
    settings, engine_flags = parse_serve_flags(services["prefrontal"]["command"])
    assert settings.max_n == 2
    assert engine_flags == ["Qwen/Qwen3-8B", "--max-model-len", "4096"]


def test_the_store_is_on_a_volume(services):
    server = services["prefrontal"]
    volumes = [mount["target"] for mount in server["volumes"] if mount["type"] == "volume"]
    assert str(Path(server["environment"]["PREFRONTAL_STORE"]).parent) in volumes


def test_mounted_files_exist(services):
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    files = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    assert files
    assert [file for file in files if not file.is_file()] == []


def test_ports_are_published_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}


def test_prometheus_accepts_its_configuration(tmp_path):
    shutil.copy(ALERTS, tmp_path)
    configuration = shutil.copy(DOCKER / "compose" / "prometheus.yaml", tmp_path)
    assert "1 rule files found" in run("promtool", "check", "config", configuration)
