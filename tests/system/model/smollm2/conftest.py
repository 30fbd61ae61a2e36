import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.server import Server
from tests.support.templates import SMOLLM2


class Reference:
    """The same model, straight through transformers."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        self.model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def logits(self, tokens):
        """Row i predicts token i + 1."""
        with torch.no_grad():
            return self.model(torch.tensor([tokens])).logits[0]

    def steps(self, prompt, output):
        """For each token of `output`: the logits that it was drawn from, and the output before it."""
        rows = self.logits(prompt + output)[len(prompt) - 1 : -1]
        return [(row.clone(), output[:at]) for at, row in enumerate(rows)]


@pytest.fixture(scope="package")
def smollm2():
    with Server.smollm2() as server:
        yield server.wait_ready()


@pytest.fixture(scope="package")
def reference():
    return Reference()
