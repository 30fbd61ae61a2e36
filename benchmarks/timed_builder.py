"""For `schemas.py`. The sandbox imports this module, so it must stay light."""

from time import process_time

from app.grammar.grammar_builder import GrammarBuilder
from parsers import Start


class TimedBuilder(GrammarBuilder):
    def timed_build(self, format):
        """The clock of a job's process starts at its fork."""
        return self.build(0, Start.CLOSED, None, format), process_time()
