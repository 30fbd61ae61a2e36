"""The files under docker/, and the chart as Helm renders it."""

from pathlib import Path

import yaml

from tests.support.binaries import run

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
CHART = DOCKER / "helm"
ALERTS = CHART / "monitoring" / "alerts.yaml"
DASHBOARD = CHART / "monitoring" / "dashboard.json"

FEATURES = {
    "model": "Qwen/Qwen3-32B",
    "servedModelNames": ["qwen", "default"],
    "extraArgs": ["--max-model-len", 1048576, "--effort-budgets", {"low": 512}],
    "extraEnv": [{"name": "VLLM_NO_USAGE_STATS", "value": "1"}],
    "image": {"pullSecrets": ["registry"]},
    "gpu": {"count": 4},
    "resources": {"limits": {"memory": "200Gi"}},
    "cache": {"createClaim": True, "accessMode": "ReadWriteMany", "storageClass": "fast"},
    "apiKeys": {"keys": [{"key": "sk-a'\"#1", "name": "team-a", "maxSequences": 2000000}, {"key": "sk-b"}]},
    "huggingFaceSecret": "hub",
    "shutdown": {"preStopSeconds": 5, "drainSeconds": 300},
    "dashboard": {"enabled": True},
    "service": {"port": 80, "annotations": {"example.com/tier": "1"}},
    "nodeSelector": {"pool": "h100"},
    "podLabels": {"team": "a"},
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/templates"}],
}
# These need the resource definitions of other projects.
OPERATORS = {
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True},
    "keda": {"enabled": True},
}


def helm(*arguments, values, **options):
    return run("helm", *arguments, "--values", "-", input=yaml.safe_dump(values), **options)


def render(values):
    """The manifests of the release `chat` in the namespace `models`, by kind."""
    text = helm("template", "chat", CHART, "--namespace", "models", values=values)
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text) if manifest}


def pod(manifests):
    return manifests["Deployment"]["spec"]["template"]["spec"]


def container(manifests):
    return pod(manifests)["containers"][0]
