"""The settings that make a waiting MPI rank give up its core, for ranks that share cores."""

# By how the MPI library's name starts.
YIELD_SETTINGS = {
    "": {"OMPI_MCA_mpi_yield_when_idle": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"},
    "MPICH": {
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "8",
    },
    "Intel MPI": {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"},
}
