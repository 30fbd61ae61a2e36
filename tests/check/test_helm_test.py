"""The pod that `helm test` runs."""

import base64

import pytest

from app.check.check_command import check, parse_options
from tests.check.toy_server import ToyServer
from tests.system.deploy.chart import FEATURES, SURROUNDINGS, container, render

KEY_VARIABLE = {"name": "VLLM_API_KEY", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "key"}}}


@pytest.fixture(scope="module")
def fitted():
    return render(FEATURES | SURROUNDINGS)


def check_container(manifests):
    (only,) = manifests["Pod"]["spec"]["containers"]
    return only


def test_it_checks_the_service_from_the_same_image_without_a_gpu(fitted):
    assert fitted["Pod"]["metadata"]["annotations"]["helm.sh/hook"] == "test"
    own = check_container(fitted)
    assert (own["command"], own["image"]) == (["prefrontal", "check"], container(fitted)["image"])
    assert "nvidia.com/gpu" not in own["resources"]["limits"]
    options = parse_options(own["args"], [])
    assert (options.url, options.insecure, options.wait) == ("https://chat-prefrontal:8000", True, 1800)


def test_the_service_sends_it_nothing_and_the_network_policy_lets_it_in(fitted):
    labels = fitted["Pod"]["metadata"]["labels"].items()
    assert not fitted["Service"]["spec"]["selector"].items() <= labels
    (rule,) = fitted["NetworkPolicy"]["spec"]["ingress"]
    assert [peer["podSelector"]["matchLabels"].items() <= labels for peer in rule["from"]] == [False, True]


def test_it_reads_its_key_from_the_charts_secret(fitted, tmp_path, plain_surroundings):
    (volume,), (mount,) = fitted["Pod"]["spec"]["volumes"], check_container(fitted)["volumeMounts"]
    assert volume["secret"]["secretName"] == fitted["Secret"]["metadata"]["name"]
    (item,) = volume["secret"]["items"]
    (tmp_path / item["path"]).write_bytes(base64.b64decode(fitted["Secret"]["data"][item["key"]]))
    flags = [word.replace(mount["mountPath"], str(tmp_path)) for word in check_container(fitted)["args"][1:]]
    with ToyServer(key=FEATURES["apiKeys"]["keys"][0]["key"]) as server:
        assert check([server.url, *flags, "--only", "completions"]) == 0


def test_without_that_secret_it_gets_the_servers_variable_for_keys():
    manifests = render({"extraEnv": [KEY_VARIABLE, {"name": "HF_TOKEN", "value": "hf-1"}]})
    assert check_container(manifests)["args"] == ["http://chat-prefrontal:8000", "--wait=1800"]
    assert check_container(manifests)["env"] == [{"name": "no_proxy", "value": "*"}, KEY_VARIABLE]
    assert "volumes" not in manifests["Pod"]["spec"]
