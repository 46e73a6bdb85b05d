"""A few steps of one token, which take a new stage through every kernel, so that no request waits for a compile."""

from ...protocol.messages import Generate, Grant, ImageSpan, Join, Pool, Prompt, Step, TableEdit
from ...protocol.sampling import Sampling
from .stage import Setting, Stage

SEQUENCE = -1


def warm_up(stage: Stage, setting: Setting) -> None:
    if setting.info.pooling:
        _run_first_token(stage, Prompt((0,)), Pool())
        return
    scored = Generate(1, Sampling(prompt_logprobs=0))
    proposals = min(2, setting.config.speculative_config.most_drafts, stage.layout.max_seq_len - 2)
    _run_first_token(stage, Prompt((0, 0)), scored)  # which scores the prompt's second token
    _run_first_token(stage, Prompt((0,)), scored, proposals)  # which samples, and drafts
    if setting.images:
        image = ImageSpan(0, setting.images.spec.blank_tile)
        _run_first_token(stage, Prompt((0,), images=(image,)), Generate(1))


def _run_first_token(stage: Stage, prompt: Prompt, task: Generate | Pool, proposals: int = 0) -> None:
    """All its blocks and its state lie on the page that is there for padding."""
    layout = stage.layout
    padding_page = layout.pages
    blocks = layout.blocks(2 + proposals)
    edits = [
        TableEdit(number, 0, (padding_page,) * blocks * group.pages_per_block)
        for number, group in enumerate(layout.groups)
    ]
    if layout.states:
        edits.append(TableEdit(layout.states.number, 0, (padding_page,) * layout.pages_per_state))
    join = Join(SEQUENCE, prompt, task)
    grant = Grant(SEQUENCE, 0, 1, tuple(edits), proposals=proposals)
    collect = stage.sample(stage.launch(Step(0, 0, (), (join,), (grant,))), {})
    collect()
    stage.leave(SEQUENCE)
