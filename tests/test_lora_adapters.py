import gc

import pytest

from app.engine.engine_request import LoraAdapter
from app.lora_adapters import AdaptersInUse, AdapterUsage, Registry


def staged(registry, name):
    def fill(number, folder):
        fields = {"source": "s", "stamp": [], "parent": "base", "is_3d": False, "created": 0}
        return LoraAdapter(name=name, id=number, folder=str(folder), **fields)

    return registry.stage(fill)


def folders(registry):
    gc.collect()
    registry.sweep()
    return sorted(each.name for each in registry.folder.iterdir() if each.is_dir())


@pytest.fixture
def front_ends(tmp_path):
    return Registry(tmp_path / "adapters"), Registry(tmp_path / "adapters")


def test_a_change_is_seen_by_another_front_end_at_once(front_ends):
    first, second = front_ends
    assert second.find("a") is None
    for number in range(1, 20):
        assert first.add(staged(first, "a"), may_replace=True)
        assert second.find("a").id == number
    assert not second.add(staged(second, "a"), may_replace=False)
    assert [second.remove("a"), first.remove("a"), first.find("a")] == [True, False, None]


def test_files_stay_until_the_last_request_of_any_front_end_has_gone(front_ends):
    first, second = front_ends
    first.add(staged(first, "a"), may_replace=False)
    in_use, being_loaded = second.find("a"), staged(second, "b")
    first.remove("a")
    assert folders(first) == ["1", "2"]
    del in_use, being_loaded
    assert folders(first) == []
    assert staged(first, "a").id == 3


def test_a_failed_copy_leaves_nothing(front_ends):
    with pytest.raises(ZeroDivisionError):
        front_ends[0].stage(lambda *_: 1 / 0)
    assert folders(front_ends[0]) == []


def test_the_metric_joins_all_front_ends(tmp_path):
    own = [AdaptersInUse(["b"], []), AdaptersInUse(["a", "b"], ["c"])]
    usages = [AdapterUsage(tmp_path, index, 2, lambda index=index: own[index]) for index in range(2)]
    usages[1].publish()
    (sample,) = usages[0].metric(max_loras=2).samples
    assert sample.labels == {"max_lora": "2", "running_lora_adapters": "a,b", "waiting_lora_adapters": "c"}
