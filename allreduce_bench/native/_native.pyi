from typing import Any

# Names with commas between them. The position of a name is its code.
COLLECTIVES: str
DTYPES: str
OPS: str

DTYPE_SHIFT: int
OP_SHIFT: int
ROOT_SHIFT: int
DISAGREED: int
MAY_OVERFLOW: int
COUNTS_DIFFER: int
DRIVER_ERROR: int
FAILURE_BYTES: int
MAX_ARGUMENTS: int
MAX_FAN_IN: int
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
check_in_python: int
repeat_plan: int
time_plan: int
rotate_pointers: int
fill_periodic: int
poison_elements: int
compare_periodic: int
wait_for_stream: int
launch_graph: int
was_interrupted: int
run_compute: int
init_shm_group: int
shm_collective: int
shm_alltoallv: int
find_late_ranks: int
add_shared_memory: int
remove_shared_memory: int

def run(calls_address: int, call_count: int, /) -> int: ...  # returns an error code, or 0
def user_function_for(dtype: int, op: int, /) -> int: ...  # returns an address for MPI_Op_create
def kernel(dtype: int, op: int, instruction_set: int = ..., /) -> int: ...  # returns its address
def shm_sizes(ranks: int, /) -> tuple[int, int]: ...  # bytes of a ShmGroup, and of a window part
def set_lookup_tables(
    ndarray: type, known_dtypes: dict[Any, tuple[int, int]], op_codes: dict[str, int], /
) -> None: ...
def call_on_arrays(
    group: int, collective: int, source: object, result: object, op: object, root: object, /
) -> int | None: ...
