/* The calls of a plan that go to a GPU's driver. Each takes the driver's function by address. */
#include <sched.h>

#include "native.h"

enum { NOT_READY = 600 }; /* in CUDA and in HIP */
static const double SIGNAL_INTERVAL_SECONDS = 0.25;

/* Polls until the stream is idle. A blocking wait would never learn that a peer has failed. */
int wait_for_stream(int (*query)(void *), void *stream, int (*get_async_error)(void *, int *),
                    void *communicator, int (*was_interrupted)(void)) {
    double next_signal_check = monotonic_seconds() + SIGNAL_INTERVAL_SECONDS;
    int status;
    while ((status = query(stream)) == NOT_READY) {
        int async_error = 0, error = get_async_error(communicator, &async_error);
        if (error || async_error) return error ? error : async_error;
        if (monotonic_seconds() > next_signal_check) {
            if (was_interrupted()) return ABORTED;
            next_signal_check = monotonic_seconds() + SIGNAL_INTERVAL_SECONDS;
        }
        sched_yield(); /* NCCL's proxy thread may have no other core */
    }
    return status ? DRIVER_ERROR + status : 0;
}

int launch_graph(int (*launch)(void *, void *), void *graph, void *stream) {
    int status = launch(graph, stream);
    return status ? DRIVER_ERROR + status : 0;
}
