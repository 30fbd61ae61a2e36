"""Lark grammars and regular expressions mean what they do to llguidance."""

import random

import pytest

from app.errors import ApiError
from app.grammar.inputs.lark_grammars import COMMON
from app.prompt import InputGrammar
from tests.grammar.inputs.input_samples import admitted, forced, is_valid, samples
from tests.parsers.harness import SCALE

_ATOMS = [
    *(
        "a",
        "n",
        "é",
        "🌊",
        '"',
        "/",
        " ",
        "#",
        ".",
        "-",
        "]",
        "}",
        r"\.",
        r"\\",
        r"\n",
        r"\t",
        r"\x41",
        r"\ ",
    ),
    *(
        r"\u00e9",
        r"\u{1F30A}",
        r"\d",
        r"\W",
        r"\s",
        r"\pL",
        r"\P{Han}",
        "[^a]",
        "[]a]",
        "[^]\n]",
        "[a-z&&[^n]]",
    ),
    *("[[:upper:]/]", r"[\x00-\x1f\]]", "[é-潮]", r"[\w--\d]", "(?i)", "(?s)", r"(?-u:\w)", "(?R:.)"),
]
_GROUPS = ["({})", "(?:{})", "(?i:{})", "(?-i:{})", "(?x:{}\n)", "(?s:{}|)"]
_COUNTS = ["", "", "", "?", "*", "+", "+?", "{2}", "{0}", "{1,}", "{0,5}", "{ 2, 3 }"]


def random_regex(rng, depth=2):
    def part():
        nests = depth and rng.random() < 0.3
        atom = rng.choice(_GROUPS).format(random_regex(rng, depth - 1)) if nests else rng.choice(_ATOMS)
        return atom if atom in ("(?i)", "(?s)", " ", "#") else atom + rng.choice(_COUNTS)

    return "|".join("".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


def check(grammar, family="hermes", count=10):
    texts = samples(grammar, count)
    valid = [text for text in texts if is_valid(grammar, text)]
    assert admitted(forced(grammar, family), texts) == valid, grammar.definition
    return valid


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(40 * SCALE))
def test_random_regular_expressions(seed):
    rng = random.Random(seed)
    # A comment may swallow a parenthesis.
    pattern = next(p for p in iter(lambda: random_regex(rng), None) if "#" not in p or "(?x" not in p)
    family = rng.choice(["hermes", "qwen_xml", "pythonic"])
    assert check(InputGrammar("regex", pattern), family)
    # Within a rule that nests, it is a terminal of its own.
    nested = 'start: "x" A | "(" start | "[" start "]"\nA: /' + pattern.replace("/", r"\/") + "/"
    texts = samples(InputGrammar("regex", pattern), 10)
    valid = [f"(x{text}" for text in texts if is_valid(InputGrammar("regex", pattern), text)]
    assert admitted(forced(nested, family), [f"(x{text}" for text in texts]) == valid


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", COMMON)
def test_the_common_terminals(name):
    assert check(InputGrammar("lark", f"start: {name}\n%import common.{name}"), count=30)


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        ('start: "a"~2..3 "b"~2 "c"{,1} "d"{2,}', ["aabbdd", "aaabbcddd"], ["abbdd", "aaaabbdd", "aabbd"]),
        ('start: "a" // one\n  # two\n\n  | "#" | "//" | /\\// -> slash\r\n', ["a", "#", "//", "/"], [""]),
        (r'start: "\x41\u00e9\\x" "0".."9" "É"i', ["Aé\\x7é", "Aé\\x0É"], ["aé\\x7é", "Aé\\xaé"]),
        ('!start: _a my-rule\n_a: _B\n?my-rule: ["c"] |\n_B: /b./is', ["B\nc", "bb"], ["b", "bbcc"]),
        ("start: /a b # c\n [d e]/x", ["abd", "abe"], ["a bd", "ab "]),
        ('start: start "," x | x\nx: "a" x | "b" x?', ["b", "aab,bab"], ["a", "b,", "ba"]),
        ('start: a\na: "x" b | "."\nb: "y" a', [".", "xyxy."], ["x.", "xy"]),
        ('start: x "!"\nx[lazy]: /.*;/', ["a;!"], ["a;b;!"]),
        ('start: x "!"\nx[capture="c", suffix=";", temperature=0.5]: /.*/', ["a;!"], ["a!", ";;!"]),
        ('start: x ";"\nx[stop=";"]: /.*/', ["a;"], ["a;;"]),
        ('%llguidance {}\nstart: ""\nunused: missing', [""], [" "]),
        ('start: "a" "b" ";"?\n%ignore " "', ["ab", "a  b ", "a b ;"], [" ab", "ab; "]),
        ('start: "a" "b"\n%ignore /#.*/\n%ignore "\\n"', ["a#b\nb"], ["a#b"]),
        ('start: W "to" W\nW: /[a-z]+/\n%ignore " "', ["a to b", "a tob"], ["ato b", "atob"]),
        ('start: "{" (/[^{}]/ | start)* "}"', ["{}", "{a\n{bc}d}"], ["{a", "{a}b"]),
        ('start: "{" x* x "}"\nx: /[^{}]/ | start', ["{a}", "{abc{d}}"], ["{}"]),
        ('start: n n\n%import common.INT -> n\n%ignore " "', ["1 2"], ["12"]),
        (
            r"start: /(?P<day>\d\d?)(?:st|th)?\s+at\s+(0?[1-9]|1[0-2])(AM|PM)$/",
            ["7th at 10AM"],
            ["7 at 13PM"],
        ),
        ('start: /[a-z]+/ "s"', ["tides"], ["s", "tide"]),
        ('start: "(" start{2,5} ")" | "x"', ["(xx)", "(xx(xxx)xx)"], ["(x)", "(xxxxxx)"]),
    ],
)
def test_lark(grammar, valid, invalid):
    assert admitted(forced(grammar), valid + invalid) == valid


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'begin: "a"', "no start"),
        ("lark", 'start: "a" missing', "unknown name"),
        ("lark", 'start: ("a"', "Expected"),
        ("lark", 'start: A\nA.2: "a"', "priority"),
        ("lark", 'start: "a"\n%import python.NAME', "Unknown common"),
        ("lark", "start: %json {", "not followed by JSON"),
        ("lark", "start: <|eos|>", "names a token"),
        ("lark", "start: <[257]>", "names a token"),
        ("lark", "start: @other", "another grammar"),
        ("lark", '%llguidance {"allow_invalid_utf8": true}\nstart: /\\xff/', "allow_invalid_utf8"),
        ("lark", '%llguidance []\nstart: "a"', "an object"),
        ("regex", r"(?x)\x 41", "inside an escape"),
        ("regex", "(?x)( ?i:a)", "inside an escape"),
        ("lark", 'start: "(" start ")"', "matches no text"),
        ("lark", 'start: start "a"', "matches no text"),
        ("lark", 'start: "a" A\nA: /b+/ & /c+/', "matches no text"),
        ("lark", 'start: "\ud800"', "surrogate"),
        ("lark", 'start: "a"' + " " * 200_000, "more than 200000 characters"),
        (
            "lark",
            "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(400)) + "r400:",
            "too deeply",
        ),
        ("regex", "a(?=b)", "look-around"),
        ("regex", r"a\b", "lookarounds"),
        ("regex", "a[b&&c]", "matches no text"),
        ("regex", "a{20000}", "the limit is 10000"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_its_field(syntax, definition, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        forced(InputGrammar(syntax, definition, "tools[3].format.definition"))
    assert (refusal.value.status, refusal.value.param) == (400, "tools[3].format.definition")
