"""Where reasoning begins and ends, derived from a family's table as a finite automaton.

The thinking budget runs on a GPU, where the parser can't. A finite automaton can: it is one table, with a
row for each state and a column for each kind of symbol. `patterns` turns markers into chains of nodes,
`reader` follows the table's rules along them, and `automaton` lists all that the reader can come to.
"""
