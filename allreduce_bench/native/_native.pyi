MAX_ARGUMENTS: int

# Addresses of C functions; native.h has their signatures.
copy_bytes: int
wait_asleep: int
shm_allreduce: int
shm_allreduce_resident: int
shm_broadcast: int

def run(calls: int, count: int, /) -> int: ...
def time_steps(
    calls: int, count: int, barrier: int, repeats: int, steps: int, seconds: int, /
) -> int: ...
def window_bytes(ranks: int, piece_bytes: int, /) -> int: ...
def kernels(dtype: str, portable: bool = False, /) -> dict[str, int]: ...
