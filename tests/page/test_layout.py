"""The page on screens of every width."""

import pytest

from support.browser import DESKTOP, PHONE
from support.page import suspended

pytestmark = pytest.mark.slow
WIDE_ANSWER = f"""See {"w" * 60}, and `inline` code:

```python
print("{"a long line " * 9}")
```

| Name | Kind | Description | Default | Examples | Remarks |
| --- | --- | --- | --- | --- | --- |
| temperature | number | randomness | one | several | none |"""


@pytest.mark.parametrize("size", [PHONE, (481, 800), (861, 500), DESKTOP], ids=lambda size: f"{size[0]}px")
def test_nothing_is_clipped(server, page, size, tmp_path):
    page.resize(*size)
    page.visit(server)
    page.ask("Something wide, please", WIDE_ANSWER)
    with suspended(server.runner):
        page.send("More")
        page.wait_for(".sequence.prefill")
        for colours in ("light", "dark"):
            page.prefer(colours)
            page.screenshot(tmp_path / f"{colours}.png")
        assert page.clipped() == []
        assert min(page.each(".bar", "node.offsetWidth")) > 100
