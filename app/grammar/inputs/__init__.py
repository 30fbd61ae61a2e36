"""The input of a custom tool: its Lark grammar or regular expression, as rules in a family's own syntax.

llguidance can't be given such a grammar as it stands. In JSON its text is escaped, and between tags its last
terminal would take the closer for more text. So the grammar is read into a `Language`, and written anew.
"""

from app.grammar.inputs.input_rules import InputRules, input_error

__all__ = ["InputRules", "input_error"]
