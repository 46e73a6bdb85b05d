"""EBNF in llama.cpp's GBNF dialect. We read it ourselves, since each back end's reader changes some grammars."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from .backend import GrammarError

TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*)*
    (?P<token> "(?:\\.|[^"\\])*" | \[(?:\\.|[^]\\])*] | \{[\d\s,]+} | ::= | [\w-]+ | [().|*+?] | $ )?""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
NAME = re.compile(r"[\w-]+")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


@dataclass
class Characters:
    ranges: list[tuple[int, int]]
    negated: bool = False


@dataclass
class Repeat:
    inner: "EbnfNode"
    least: int
    most: int | None


@dataclass
class Alternatives:
    sequences: list[list["EbnfNode"]]


EbnfNode = Characters | Repeat | Alternatives | str  # a string names a rule
EbnfRules = dict[str, Alternatives]


def read_ebnf(text: str) -> EbnfRules:
    tokens = _tokens(text)[::-1]
    rules = {}

    def choice() -> Alternatives:
        sequences: list[list[EbnfNode]] = [[]]
        while tokens and tokens[-1] != ")" and tokens[-2:-1] != ["::="]:
            token = tokens.pop()
            if token == "|":
                sequences.append([])
            elif (token in REPEATS or token[0] == "{") and sequences[-1]:
                sequences[-1].append(_repeat(sequences[-1].pop(), token))
            elif token == "(":
                sequences[-1].append(choice())
                if not tokens or tokens.pop() != ")":
                    raise GrammarError("it cannot be read: a bracket is never closed")
            else:
                sequences[-1].append(_atom(token))
        return Alternatives(sequences)

    while tokens:
        name = tokens.pop()
        if not NAME.fullmatch(name) or not tokens or tokens.pop() != "::=":
            raise GrammarError(f"it cannot be read at {name!r}: a rule is written `name ::= ...`")
        if name in rules:
            raise GrammarError(f"the rule {name} is defined twice")
        rules[name] = choice()
    for name in sorted({"root"}.union(*map(_references, rules.values())) - rules.keys()):
        raise GrammarError(f"there is no rule named {name}")
    if endless := _rules_that_never_pass(rules, _ends):
        raise GrammarError(f"the rule {endless[-1]} recurses without end; give it a way out")
    return rules


def is_regular(rules: EbnfRules) -> bool:
    """Whether no rule reaches itself."""
    return not _rules_that_never_pass(rules, lambda node, recursive: _references(node).isdisjoint(recursive))


def write_rule(node: EbnfNode, characters: Callable[[Characters], str], name: Callable[[str], str]) -> str:
    """In the notation that both back ends share, but for characters and names."""
    match node:
        case Characters():
            return characters(node)
        case Repeat(_, _, 0):
            return '""'
        case Repeat(inner, least, most):
            bounds = f"{{{least},{'' if most is None else most}}}"
            suffix = next((sign for sign, meaning in REPEATS.items() if meaning == bounds), bounds)
            return f"({write_rule(inner, characters, name)}){suffix}"
        case Alternatives(sequences):
            written = (" ".join(write_rule(part, characters, name) for part in parts) or '""' for parts in sequences)
            return f"({' | '.join(written)})"
    return name(node)


def character_class(node: Characters) -> str:
    spans = (f"\\U{low:08x}" + (f"-\\U{high:08x}" if high > low else "") for low, high in node.ranges)
    return f"[{'^' * node.negated}{''.join(spans)}]"


def _tokens(text: str) -> list[str]:
    tokens = []
    at = 0
    while (match := TOKEN.match(text, at)) and match["token"]:
        tokens.append(match["token"])
        at = match.end()
    if match and match["token"] is None:
        line = text.count("\n", 0, match.end()) + 1
        raise GrammarError(f"it cannot be read in line {line}, at {text[match.end() :][:20]!r}")
    return tokens


def _repeat(inner: EbnfNode, operator: str) -> Repeat:
    bounds = "".join(REPEATS.get(operator, operator)[1:-1].split())
    least, comma, most = bounds.partition(",")
    if not comma:
        return Repeat(inner, int(least), int(least))
    return Repeat(inner, int(least or 0), int(most) if most else None)


def _atom(token: str) -> EbnfNode:
    if token[0] == '"':
        return Alternatives([[Characters([(code, code)]) for code in map(_code, CHARACTER.findall(token[1:-1]))]])
    if token[0] == "[":
        parts = CHARACTER.findall(token[1:-1].removeprefix("^"))
        ranges = []
        while parts:
            count = 3 if len(parts) >= 3 and parts[1] == "-" else 1
            ranges.append((_code(parts[0]), _code(parts[count - 1])))
            del parts[:count]
        if not ranges or any(low > high for low, high in ranges):
            raise GrammarError(f"the character class {token} is empty or runs backwards")
        return Characters(ranges, token[1] == "^")
    if token == ".":
        return Characters([(0, 0x10FFFF)])
    if not NAME.fullmatch(token):
        raise GrammarError(f"it cannot be read at {token!r}")
    return token


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    if len(character) == 2 and character[1].isalnum() and character[1] not in ESCAPES:
        raise GrammarError(f"the escape {character} is unknown")
    return ord(ESCAPES.get(character[1], character[1]) if len(character) == 2 else character)


def _references(node: EbnfNode) -> set[str]:
    if isinstance(node, Alternatives):
        return set().union(*(_references(part) for parts in node.sequences for part in parts))
    if isinstance(node, Repeat):
        return _references(node.inner)
    return {node} if isinstance(node, str) else set()


def _ends(node: EbnfNode, endless: EbnfRules) -> bool:
    if isinstance(node, Alternatives):
        return any(all(_ends(part, endless) for part in parts) for parts in node.sequences)
    if isinstance(node, Repeat):
        return not node.least or _ends(node.inner, endless)
    return isinstance(node, Characters) or node not in endless


def _rules_that_never_pass(rules: EbnfRules, passes: Callable[[EbnfNode, EbnfRules], bool]) -> list[str]:
    """Returns the rules that are left when those that pass are struck out again and again."""
    left = dict(rules)
    while passed := [name for name, rule in left.items() if passes(rule, left)]:
        for name in passed:
            del left[name]
    return list(left)
