"""The values that fit the chart into a cluster."""

from urllib.parse import urlsplit

import pytest

from app.api.http.auth import OriginCheck
from app.cli.flags import parse_serve_flags
from tests.system.deploy.chart import (
    DIGEST,
    FEATURES,
    OPERATORS,
    SURROUNDINGS,
    container,
    pod,
    refusal,
    render,
)

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


@pytest.fixture(scope="module")
def fitted():
    return render(FEATURES | OPERATORS | SURROUNDINGS)


def test_containers_and_variables_join_the_pod(fitted):
    assert [each["name"] for each in pod(fitted)["initContainers"]] == ["fetch", "router"]
    assert pod(fitted)["initContainers"][0] == SURROUNDINGS["initContainers"][0]
    assert container(fitted)["envFrom"] == SURROUNDINGS["envFrom"]
    assert container(fitted)["image"] == f"prefrontal@{DIGEST}"


def test_common_labels_are_on_everything_but_the_selectors(fitted):
    template = fitted["Deployment"]["spec"]["template"]
    ours = [manifest for kind, manifest in fitted.items() if kind not in ("LimitRange", "ResourceQuota")]
    store = render(SURROUNDINGS | {"store": {"sqlite": {"enabled": True}}})["PersistentVolumeClaim"]
    for each in (*ours, store, template):
        assert each["metadata"]["labels"]["cost-centre"] == "42"
        assert each["metadata"]["annotations"]["example.com/owner"] == "ada: true"
    assert template["metadata"]["labels"]["team"] == FEATURES["podLabels"]["team"]
    assert (
        "team"
        not in fitted["Deployment"]["spec"]["selector"]["matchLabels"] | fitted["Service"]["spec"]["selector"]
    )


def test_the_pod_runs_under_the_account_that_is_made(fitted):
    account = fitted["ServiceAccount"]["metadata"]
    assert pod(fitted)["serviceAccountName"] == account["name"]
    assert account["annotations"]["example.com/role"] == "reader"
    assert pod(fitted)["automountServiceAccountToken"] is False


def test_an_existing_account_is_used_and_not_made():
    manifests = render({"serviceAccount": {"name": "mine", "automount": True}})
    assert (pod(manifests)["serviceAccountName"], pod(manifests)["automountServiceAccountToken"]) == (
        "mine",
        True,
    )
    assert "ServiceAccount" not in manifests


def test_the_ways_in_lead_to_the_service(fitted):
    name, (port, events) = fitted["Service"]["metadata"]["name"], fitted["Service"]["spec"]["ports"]
    paths = [path for rule in fitted["Ingress"]["spec"]["rules"] for path in rule["http"]["paths"]]
    assert [path["path"] for path in fitted["Ingress"]["spec"]["rules"][1]["http"]["paths"]] == ["/v1"]
    for path in paths:
        assert path["backend"]["service"] == {"name": name, "port": {"name": port["name"]}}
    assert (
        fitted["Ingress"]["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-read-timeout"]
        == "600"
    )
    assert fitted["HTTPRoute"]["spec"]["rules"][0]["backendRefs"] == [{"name": name, "port": port["port"]}]
    (rule,) = fitted["NetworkPolicy"]["spec"]["ingress"]
    assert [each["port"] for each in rule["ports"]] == [port["targetPort"], events["port"]]


@pytest.mark.parametrize("source", ["flag", "variable"])
def test_allowed_hosts_admit_whatever_the_chart_sends(source):
    given = {"extraArgs": ["--allowed_hosts", "mine.example.org", "ours.example.org"]}
    if source == "variable":
        hosts = '["mine.example.org", "ours.example.org"]'
        given = {"extraEnv": [{"name": "PREFRONTAL_ALLOWED_HOSTS", "value": hosts}]}
    ingress = {"enabled": True, "hosts": [{"host": "*.example.net"}, {}]}
    manifests = render(given | {"ingress": ingress, "httpRoute": OPERATORS["httpRoute"]})
    check = OriginCheck(parse_serve_flags(container(manifests)["args"])[0], has_keys=False)
    helm_test = urlsplit(manifests["Pod"]["spec"]["containers"][0]["args"][0]).netloc
    probes = ["10.1.2.3:8000", "[fd00::3]:8000"]
    in_cluster = [f"chat-prefrontal.models{rest}:8000" for rest in ("", ".svc", ".svc.cluster.local")]
    outside = ["a.example.net", "llm.example.com", "mine.example.org", "ours.example.org"]
    hosts = [helm_test, *probes, *in_cluster, *outside, "page.example"]
    assert [host for host in hosts if check.refusal("GET", {b"host": host.encode()})] == ["page.example"]


def test_allowed_hosts_from_a_config_map_are_kept():
    source = {"configMapKeyRef": {"name": "settings", "key": "hosts"}}
    manifests = render({"extraEnv": [{"name": "PREFRONTAL_ALLOWED_HOSTS", "valueFrom": source}]})
    assert container(manifests)["args"][-1].startswith("--allowed-hosts=$(PREFRONTAL_ALLOWED_HOSTS),chat-")


def test_extra_objects_are_templates(fitted):
    assert fitted["LimitRange"]["metadata"] == fitted["ResourceQuota"]["metadata"] == {"name": "chat"}


def test_the_certificate_is_on_a_volume_that_kubernetes_updates(fitted):
    settings, _ = parse_serve_flags(container(fitted)["args"])
    (volume,) = (
        each for each in pod(fitted)["volumes"] if each.get("secret") == {"secretName": "certificate"}
    )
    (mount,) = (each for each in container(fitted)["volumeMounts"] if each["name"] == volume["name"])
    assert "subPath" not in mount
    assert settings.ssl_certfile == f"{mount['mountPath']}/tls.crt"
    assert settings.ssl_keyfile == f"{mount['mountPath']}/tls.key"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "values",
    [
        {"tls": {"existingSecret": "certificate"}},
        {"extraArgs": ["--ssl-certfile", "/mine/tls.pem"]},
        {"extraArgs": ["--ssl_certfile=/mine/tls.pem"]},
        {"extraEnv": [{"name": "PREFRONTAL_SSL_CERTFILE", "value": "/mine/tls.pem"}]},
        {"tls": {"enabled": True}, "envFrom": [{"configMapRef": {"name": "settings"}}]},
    ],
    ids=str,
)
def test_whatever_calls_the_pod_follows_tls(values):
    manifests = render(OPERATORS | {"ingress": SURROUNDINGS["ingress"]} | values)
    assert [container(manifests)[probe]["httpGet"]["scheme"] for probe in PROBES] == ["HTTPS"] * 3
    assert manifests["ServiceMonitor"]["spec"]["endpoints"][0]["scheme"] == "https"
    assert manifests["Service"]["spec"]["ports"][0]["appProtocol"] == "https"
    annotations = manifests["Ingress"]["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"


def test_a_changed_probe_keeps_the_rest_and_the_time_to_start(fitted):
    startup, _, liveness = (container(fitted)[probe] for probe in PROBES)
    assert (startup["periodSeconds"], startup["failureThreshold"]) == (60, 30)
    assert (liveness["failureThreshold"], liveness["httpGet"]["path"]) == (12, "/health")


def test_client_certificates_need_probes_of_ones_own():
    values = {"tls": {"existingSecret": "certificate"}, "extraArgs": ["--ssl-cert-reqs", 2]}
    assert "client certificate" in refusal(values)
    own = {"exec": {"command": ["/mine/probe"]}}
    manifests = render(values | {"probes": dict.fromkeys(("startup", "readiness", "liveness"), own)})
    assert [container(manifests)[probe].keys() & {"exec", "httpGet"} for probe in PROBES] == [{"exec"}] * 3


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"commonLabels": {"app.kubernetes.io/name": "mine"}}, "selects its pods"),
        ({"image": {"digest": "0123abcd"}}, "digest"),
        ({"ingress": {"enabled": True}}, "ingress.hosts"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
        ({"tls": {"enabled": True}}, "tls.existingSecret"),
        ({"serviceAccount": {"name": "a"}, "serviceAccountName": "b"}, "not both"),
        ({"sidecars": [{"name": "router"}]}, "image"),
        ({"apiKeys": {"keys": [{"key": "a", "options": ["admin\nb"]}]}}, "options"),
    ],
    ids=str,
)
def test_wrong_values_are_refused_by_name(values, cause):
    assert cause in refusal(values)
