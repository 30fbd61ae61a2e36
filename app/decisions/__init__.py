"""Questions about an input, answered from the logprobs of labels. It knows no protocol."""
