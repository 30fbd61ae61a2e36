import pytest
from vllm.config import SchedulerConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from app.engine.plugins.engine_core import SchedulerExtension
from app.errors import StartupError


class OperatorsScheduler(AsyncScheduler):
    pass


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"async_scheduling": False}, Scheduler),
        ({"async_scheduling": True}, AsyncScheduler),
        ({"scheduler_cls": OperatorsScheduler}, OperatorsScheduler),
    ],
)
def test_our_extension_comes_first_in_whichever_scheduler_is_chosen(options, chosen):
    scheduler = SchedulerConfig.default_factory(**options).get_scheduler_cls()
    assert scheduler.__mro__[1:] == (SchedulerExtension, *chosen.__mro__)


def test_a_scheduler_that_could_not_resume_or_run_grammars_stops_the_start():
    with pytest.raises(StartupError, match="--scheduler-cls: dict is no subclass"):
        SchedulerConfig.default_factory(scheduler_cls=dict).get_scheduler_cls()
