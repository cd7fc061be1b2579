from typing import Any, TypeAlias

MAX_ARGUMENTS: int
TRIAL_CALLS: int
BEST_INSTRUCTION_SET: int

# Addresses of C functions; the headers have their signatures.
copy_bytes: int
combine_pair: int
divide_values: int
widen_values: int
means_of_wide_sums: int
find_large_value: int
wait_for_request: int
require_equal: int
ask_python: int
repeat_plan: int
rotate_pointers: int
fill_periodic: int
spoil: int
compare_periodic: int
init_team: int
shm_collective: int
shm_allreduce_resident: int

_Plan: TypeAlias = tuple[int, int]  # the address of the calls, and their count

def run(plan: _Plan, /) -> int: ...
def time_steps(
    before: _Plan, timed: _Plan, after: _Plan, repeats: int, steps: int, seconds: int, /
) -> int: ...
def user_function_for(dtype: int, op: int, /) -> int: ...
def kernel(dtype: int, op: int, instruction_set: int = ..., /) -> int: ...
def sizes_for(ranks: int, /) -> tuple[int, int]: ...  # of a Team, and of a part of its window
def late_ranks(team: int, /) -> list[int]: ...
def know_arrays(
    ndarray: type, known_dtypes: dict[Any, tuple[int, int]], op_codes: dict[str, int], /
) -> None: ...
def call_on_arrays(
    team: int, collective: int, source: object, result: object, op: object, root: object, /
) -> int | None: ...
