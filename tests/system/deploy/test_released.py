"""Values that were written for the first released chart give the manifests that they gave then."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.system.deploy.chart import CHART, OPERATORS, SURROUNDINGS, render

RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_text())


def comparable(manifests):
    """Without the dashboard, the alerts and the pod of `helm test`, which have tests of their own."""
    manifests.pop("Pod")
    manifests.get("ConfigMap", {}).pop("data", None)
    manifests.get("PrometheusRule", {}).pop("spec", None)
    return manifests


@pytest.mark.parametrize("case", RELEASED["cases"])
@pytest.mark.parametrize("defaults", ["current", "released"])
def test_the_manifests_are_the_same(case, defaults, tmp_path):
    chart = CHART
    if defaults == "released":  # As under `helm upgrade --reuse-values`.
        chart = shutil.copytree(CHART, tmp_path / "chart")
        (chart / "values.yaml").write_text(yaml.safe_dump(RELEASED["defaults"]))
    values, manifests = RELEASED["cases"][case]["values"], RELEASED["cases"][case]["manifests"]
    assert comparable(render(values, chart=chart)) == manifests


def test_newer_values_need_no_defaults(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "values.yaml").write_text(yaml.safe_dump(RELEASED["defaults"]))
    values = SURROUNDINGS | OPERATORS | {"store": {"sqlite": {"enabled": True}}, "keda": {"enabled": False}}
    manifests = render(values, chart=chart)
    assert manifests == render(values)
    assert {rule["timeouts"]["request"] for rule in manifests["HTTPRoute"]["spec"]["rules"]} == {"0s"}
