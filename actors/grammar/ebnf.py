"""Reading an EBNF grammar, in llama.cpp's GBNF dialect, before a back end does."""

from typing import Any

from llguidance import gbnf_to_lark as gbnf

from .backend import GrammarError


def check_ebnf(text: str) -> None:
    """Refuse one that cannot be read, or with a rule that can never end."""
    try:
        rules = gbnf.GrammarParser().parse(text)
    except gbnf.GbnfToLarkError as error:
        raise GrammarError(f"the grammar cannot be read: {error}") from None
    if "root" not in rules:
        raise GrammarError("the grammar has no rule named root")
    endless = dict(rules)

    def ends(node: Any) -> bool:
        if isinstance(node, gbnf.RuleRefNode):
            return node.name not in endless
        if isinstance(node, gbnf.RepetitionNode) and not node.min_times:
            return True
        return (any if isinstance(node, gbnf.AlternativeNode) else all)(map(ends, node.children()))

    while endless:
        finite = [name for name, rule in endless.items() if ends(rule.alternatives)]
        if not finite:
            raise GrammarError(f"the grammar's rule {list(endless)[-1]} recurses without end; give it a way out")
        for name in finite:
            del endless[name]
