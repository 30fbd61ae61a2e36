"""The engine lived through the other checks. Replies resume after a restart, so they would not show one."""

from app.check.findings import Fault, Skipped
from app.check.scrapes import METRICS, scrapes
from app.check.subject import Subject

# Replicas have counts of their own. With so many scrapes, a low count before and a high one after are
# all but never chance.
_RESTART_SCRAPES = 10


class RestartWatch:
    def __init__(self) -> None:
        self._before: list[float] | None = None

    async def begin(self, subject: Subject) -> None:
        self._before = await _restarts(subject)

    async def check(self, subject: Subject) -> str:
        message = "The engine stopped during the checks. The server's log has the cause."
        if subject.client.met_dead_engine:
            raise Fault(message, subject.client.met_dead_engine[0])
        after = await _restarts(subject)
        if self._before is None:
            raise Skipped("The server's /metrics could not be read before the checks.")
        if min(after) > max(self._before):
            raise Fault(message, METRICS)
        if set(after) != set(self._before):
            raise Skipped("The replicas have different counts of restarts, which hides a new one.")
        return "The engine was not restarted during the checks."


async def _restarts(subject: Subject) -> list[float]:
    return [each.restarts for each in await scrapes(subject.client, _RESTART_SCRAPES)]
