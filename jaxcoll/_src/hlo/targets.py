"""What the passes need to know about each of our custom calls, and about XLA's collectives."""

import enum


class Role(enum.Enum):
    COLLECTIVE = enum.auto()  # every rank of its group makes the same call
    WAITS = enum.auto()  # for a peer that may run another program
    NEVER_WAITS = enum.auto()
    ADDED = enum.auto()  # by a pass, and no op of the program's


ATTENTION = "jaxcoll_v1_attention"
MATMUL = "jaxcoll_v2_matmul"
ONLY_MOVE = ("jaxcoll_v1_exchange", "jaxcoll_v1_exchange_parts", "jaxcoll_v1_permute")
# Only the pass for CPUs makes these two.
EXCHANGE_VIEWS = "jaxcoll_v1_exchange_views"
REDUCE_MANY = "jaxcoll_v1_reduce_many"
# The collectives whose handlers need no shapes once they have decoded the call.
CAN_START_LATE = {
    *ONLY_MOVE,
    EXCHANGE_VIEWS,
    REDUCE_MANY,
    "jaxcoll_v1_barrier",
    "jaxcoll_v1_move_rows",
    "jaxcoll_v1_reduce",
}

ROLES = {
    "jaxcoll_v1_all_gather_matmul": Role.COLLECTIVE,
    ATTENTION: Role.COLLECTIVE,
    "jaxcoll_v1_barrier": Role.COLLECTIVE,
    "jaxcoll_v1_exchange": Role.COLLECTIVE,
    "jaxcoll_v1_exchange_parts": Role.COLLECTIVE,
    "jaxcoll_v1_matmul_reduce_scatter": Role.COLLECTIVE,
    "jaxcoll_v1_move_rows": Role.COLLECTIVE,
    "jaxcoll_v1_permute": Role.COLLECTIVE,
    "jaxcoll_v1_reduce": Role.COLLECTIVE,
    EXCHANGE_VIEWS: Role.COLLECTIVE,
    MATMUL: Role.COLLECTIVE,
    REDUCE_MANY: Role.COLLECTIVE,
    "jaxcoll_v1_open_peers": Role.WAITS,  # as the kernels that follow it may
    "jaxcoll_v1_recv": Role.WAITS,
    "jaxcoll_v1_wait": Role.WAITS,
    "jaxcoll_v1_check": Role.NEVER_WAITS,
    "jaxcoll_v1_close_peers": Role.NEVER_WAITS,
    "jaxcoll_v1_fetch_add": Role.NEVER_WAITS,
    "jaxcoll_v1_get": Role.NEVER_WAITS,
    "jaxcoll_v1_put": Role.NEVER_WAITS,
    "jaxcoll_v1_ragged_dot": Role.NEVER_WAITS,
    "jaxcoll_v1_send": Role.NEVER_WAITS,
    "jaxcoll_v1_signal": Role.NEVER_WAITS,
    "jaxcoll_begin": Role.ADDED,
    "jaxcoll_callback": Role.ADDED,
    "jaxcoll_end": Role.ADDED,
    "jaxcoll_guard": Role.ADDED,
    "jaxcoll_guard_end": Role.ADDED,
    "jaxcoll_order": Role.ADDED,
    "jaxcoll_poll": Role.ADDED,
    "jaxcoll_tie": Role.ADDED,
}

# Each of XLA's collectives on CPU, and the target that can take its place.
FOR_COLLECTIVE = {
    "all-gather": "jaxcoll_v1_exchange",
    "all-reduce": "jaxcoll_v1_reduce",
    "all-to-all": "jaxcoll_v1_exchange_parts",
    "collective-permute": "jaxcoll_v1_permute",
    "reduce-scatter": "jaxcoll_v1_reduce",
}
