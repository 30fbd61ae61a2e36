"""Learns a model's format from its chat template.

A template writes past turns the way its model writes new ones. So we give it turns made of words that we
can find again (`probes`), cut off what every turn has (`turns`), and take what is left around our words for
markup (`body`, `reasoning`, `switch`, `calls`, `notations`). No step knows any model's markers. Each may
guess wrong, so a family is used only once a parser reads the template's turns back with it (`samples`,
`search`). `selection` is the way in.
"""
