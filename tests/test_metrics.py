from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram, Summary

from app.metrics import observe_all
from tests.support.plain_paths import observe_each

BOUNDS = (0.5, 1, 8)
# Quarters add up exactly in any order, and often lie on a bound.
QUARTERS = st.integers(-4, 40).map(lambda count: count / 4)


@given(st.lists(st.lists(QUARTERS | st.just(float("inf")))))
def test_it_equals_one_observation_at_a_time(batches):
    def samples(observe):
        metrics = [Histogram("h", "", buckets=BOUNDS, registry=None), Summary("s", "", registry=None)]
        for metric in metrics:
            for batch in batches:
                observe(metric, batch)
        found = (sample for metric in metrics for family in metric.collect() for sample in family.samples)
        return [sample for sample in found if not sample.name.endswith("_created")]

    assert samples(observe_all) == samples(observe_each)
