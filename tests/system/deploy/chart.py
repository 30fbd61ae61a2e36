"""The files under docker/, and the chart as Helm renders it."""

from pathlib import Path

import yaml

from tests.support.binaries import run

ROOT = Path(__file__).parents[3]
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
    "store": {"postgresqlSecret": "database"},
    "shutdown": {"preStopSeconds": 5, "drainSeconds": 300},
    "dashboard": {"enabled": True},
    "service": {"port": 80, "annotations": {"example.com/tier": "1"}},
    "nodeSelector": {"pool": "h100"},
    "podLabels": {"team": "a"},
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/templates"}],
}
CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
DIGEST = f"sha256:{'0123456789abcdef' * 4}"
# What fits the chart into a cluster: its identity, neighbours and ways in.
SURROUNDINGS = {
    "image": {"digest": DIGEST},
    "envFrom": [{"secretRef": {"name": "settings"}}],
    "initContainers": [{"name": "fetch", "image": "fetcher", "securityContext": CONFINED}],
    "sidecars": [
        {
            "name": "router",
            "image": "router",
            "ports": [{"name": "routed", "containerPort": 8200}],
            "securityContext": CONFINED,
        }
    ],
    "commonLabels": {"team": "search", "cost-centre": "42"},
    "commonAnnotations": {"example.com/owner": "ada: true"},
    "serviceAccount": {"create": True, "annotations": {"example.com/role": "reader"}},
    "tls": {"existingSecret": "certificate"},
    "probes": {"startup": {"periodSeconds": 60}, "liveness": {"failureThreshold": 12}},
    "extraPorts": [{"name": "kv-events", "containerPort": 5557}],
    "service": {
        "type": "LoadBalancer",
        "targetPort": "routed",
        "nodePort": 30080,
        "extraPorts": [{"name": "kv-events", "port": 5557}],
        "sessionAffinity": "ClientIP",
        "externalTrafficPolicy": "Local",
        "loadBalancerClass": "example.com/internal",
        "loadBalancerSourceRanges": ["192.0.2.0/24"],
        "labels": {"tier": "edge"},
    },
    "ingress": {
        "enabled": True,
        "className": "nginx",
        "hosts": [{"host": "*.example.com"}, {"paths": [{"path": "/v1"}]}],
        "tls": [{"secretName": "edge", "hosts": ["*.example.com"]}],
        "annotations": {"nginx.ingress.kubernetes.io/proxy-read-timeout": "600"},
    },
    "networkPolicy": {"enabled": True, "from": [{"podSelector": {"matchLabels": {"role": "gateway"}}}]},
    "revisionHistoryLimit": 0,
    "schedulerName": "batch",
    "hostAliases": [{"ip": "192.0.2.1", "hostnames": ["hub.example.com"]}],
    "dnsPolicy": "Default",
    "dnsConfig": {"options": [{"name": "ndots", "value": "2"}]},
    "extraObjects": [
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "{{ .Release.Name }}"}, "spec": {}},
        "apiVersion: v1\nkind: ResourceQuota\nmetadata:\n  name: {{ .Release.Name }}",
    ],
}
# These need the resource definitions of other projects.
OPERATORS = {
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True},
    "keda": {"enabled": True},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}], "hostnames": ["llm.example.com"]},
}


def helm(*arguments, values, **options):
    return run("helm", *arguments, "--values", "-", input=yaml.safe_dump(values), **options)


def render(values, *options, release="chat"):
    """The manifests of a release in the namespace `models`, by kind. `options` are Helm's."""
    text = helm("template", release, CHART, "--namespace", "models", *options, values=values)
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text) if manifest}


def refusal(values):
    return helm("template", CHART, values=values, succeeds=False)


def pod(manifests):
    return manifests["Deployment"]["spec"]["template"]["spec"]


def container(manifests):
    return pod(manifests)["containers"][0]
