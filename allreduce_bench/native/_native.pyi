from typing import TypeAlias

MAX_ARGUMENTS: int

# Addresses of C functions; native.h has their signatures.
copy_bytes: int
wait_asleep: int
repeat_plan: int
rotate_pointers: int
fill_periodic: int
spoil: int
compare_periodic: int
shm_allreduce: int
shm_allreduce_resident: int
shm_broadcast: int

_Plan: TypeAlias = tuple[int, int]  # the address of the calls, and their count

def run(plan: _Plan, /) -> int: ...
def time_steps(
    before: _Plan, timed: _Plan, after: _Plan, repeats: int, steps: int, seconds: int, /
) -> int: ...
def user_functions(dtype: str, /) -> dict[str, int]: ...
def window_bytes(ranks: int, piece_bytes: int, /) -> int: ...
def kernels(dtype: str, portable: bool = False, /) -> dict[str, int]: ...
