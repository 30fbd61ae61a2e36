"""Small inputs that would cost a grammar engine with no limits its process, gigabytes or many seconds."""

# Each letter can be read in 600 ways.
AMBIGUOUS = (
    'root ::= "Q" s "!"\ns ::= t | s t\nc ::= [a-z ] | "(" s ")"\n'
    + f"t ::= {' | '.join(f't{i}' for i in range(300))}\n"
    + "".join(f't{i} ::= c | c "{i}"\n' for i in range(300))
)
DOUBLING = (
    "root ::= x\nx[lazy] ::= r0\n"
    + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(30))
    + "r30 ::= [ab]"
)
NESTED_PATTERN = "(" * 30_000 + "secret" + ")" * 30_000
