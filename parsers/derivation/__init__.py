"""Derives a model's output format from its chat template. `selection` is the way in.

A template writes past turns the way its model writes new ones. So we find out how it takes its input
(`input_format`), give it turns made of words that we can find again and cut off what every turn has
(`sample_turns`), and take what is left around our words for markup (`derive_reasoning`,
`derive_calls`). Where a template writes no past calls, the syntax that its prompt describes writes them in
its place (`example_calls`, `call_instructions`).

No step knows any model's markers. Each may guess wrong, so a family is used only once a parser reads the
template's turns back with it.
"""
