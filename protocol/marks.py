"""Names for rare branches. Actors count them, so that a test can prove that it went there."""

from enum import StrEnum, auto


class Mark(StrEnum):
    # The scheduler.
    ENDED_WHILE_WAITING = auto()
    GRANT_AFTER_END = auto()
    RESULT_AFTER_END = auto()
    ABORT_AFTER_END = auto()
    DEADLINE_PASSED = auto()
    PREEMPTED = auto()
    RESULT_AFTER_PREEMPTION = auto()
    RESERVATION_FOR_LOST_RUNNER = auto()
    RETRIED_ALONE = auto()
    STRUCK_OUT = auto()
    BROKEN_LOGITS = auto()
    POOLED = auto()
    WAITED_FOR_AN_ADAPTER_SLOT = auto()
    ADAPTER_DRAINED = auto()

    # The cache manager.
    CHUNK_SHRUNK = auto()
    ADMISSION_REFUSED = auto()
    WAITED_FOR_RETURNING_BLOCKS = auto()
    RELEASED_UNDER_A_STEP = auto()
    WINDOW_SLID = auto()
    HIT = auto()
    PARTIAL_HIT = auto()
    WAITED_FOR_SAME_PREFIX = auto()
    SAVED_TO_HOST = auto()
    HOST_HIT = auto()
    RELEASED_UNDER_A_FETCH = auto()

    # Speculation.
    DRAFTS_SHRUNK = auto()
    DRAFT_ROWS_RETURNED = auto()
    DRAFTING_PAUSED = auto()
    BATCH_TOO_LARGE_TO_DRAFT = auto()
    DRAFT_FORBIDDEN = auto()
    ENDED_AMONG_DRAFTS = auto()

    # The supervisor.
    RUNNER_DIED = auto()
    RUNNER_STALLED = auto()
    RUNNER_PROBED = auto()
    RESTART_FAILED = auto()
    REPLACEMENT_DIFFERED = auto()
    GAVE_UP = auto()
    OLD_EPOCH_IGNORED = auto()

    # Pauses, sleep and updates.
    ABORTED_BY_A_PAUSE = auto()
    RELOAD_WAITED_FOR_COPIES = auto()
    RELOAD_REFUSED = auto()
    DIED_WHILE_RELOADING = auto()
    REPLACED_WHILE_ASLEEP = auto()
    BEGUN_UNDER_OTHER_WEIGHTS = auto()

    # Beam search.
    SEARCH_FINISHED = auto()
    PROBE_FAILED = auto()
    ENDED_UNDER_A_PROBE = auto()
    PAUSE_WAITED_FOR_A_SEARCH = auto()

    # Grammars.
    MASK_LATE = auto()
    ENDED_WHILE_COMPILING = auto()
    GRAMMAR_REUSED = auto()
    GRAMMAR_REFUSED = auto()
    GRAMMAR_RAN_OUT = auto()
    GRAMMAR_WORKER_DIED = auto()
    GRAMMAR_WORKER_STALLED = auto()
    GRAMMAR_STRUCK_OUT = auto()

    # Logits processors.
    PROCESSOR_NOT_CALLED_AGAIN = auto()
    SLOW_PROCESSOR_PASSED_OVER = auto()
    PROCESSOR_FAILED = auto()

    # Attention data parallelism.
    PLACED_BY_PREFIX = auto()
    PREFIX_ON_A_CROWDED_RANK = auto()
    RANK_IDLED = auto()
    RANKS_TOOK_TURNS = auto()

    # Transfers.
    LENT = auto()
    PULLED = auto()
    NOTHING_TO_PULL = auto()
    PULLED_IN_PART = auto()
    PULL_FAILED = auto()
    PULL_MADE_WAY = auto()
    RELEASED_UNDER_A_PULL = auto()
    TRANSFER_TIMED_OUT = auto()

    # The router.
    HANDED_OVER = auto()
    CONTEXT_SKIPPED = auto()
    CONTEXT_GIVEN_UP = auto()
    RESUMED_ELSEWHERE = auto()
    SUBREQUEST_DECLINED = auto()
    WAITED_FOR_A_SERVER = auto()
    OUT_OF_RETRIES = auto()
    SERVER_SILENT = auto()

    # The output.
    STOP_STRING = auto()
    TOKENS_AFTER_STOP = auto()
