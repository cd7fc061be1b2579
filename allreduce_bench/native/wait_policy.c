/* A wait spins, then yields, then sleeps, and periodically checks whether to abort. */
#include <sched.h>
#include <time.h>

#include "native.h"

static const double CHECK_INTERVAL_SECONDS = 0.02, MIN_SLEEP_SECONDS = 0.0002, MAX_SLEEP_SECONDS = 0.002;

double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Returns what to do after a poll that found nothing. It yields the core itself when that is due. */
WaitAction next_wait_action(const WaitPolicy *policy, WaitState *wait, size_t awaited_rank) {
    if (wait->polls++ < policy->spins) return POLL_AGAIN;
    if (!wait->start) wait->start = monotonic_seconds();
    wait->waited = monotonic_seconds() - wait->start;
    if (wait->waited - wait->last_checked > CHECK_INTERVAL_SECONDS) {
        wait->last_checked = wait->waited;
        if (policy->should_abort(policy->context, awaited_rank, wait->waited)) return ABORT;
    }
    if (wait->waited >= policy->awake_seconds) return SLEEP;
    sched_yield();
    return POLL_AGAIN;
}

/* Waits for an MPI request, in place of MPI_Wait, which would spin for ever. Nothing wakes it when the
 * message arrives, so each sleep is a small part of the time waited so far. */
int wait_for_request(const WaitPolicy *policy, int (*mpi_test)(void *, int *, void *), void *request,
                     void *status, size_t peer) {
    for (WaitState wait = {0};;) {
        for (int tries = 0; tries < 8; tries++) { /* one test advances MPI by only one message */
            int done, error = mpi_test(request, &done, status);
            if (error || done) return error;
        }
        WaitAction action = next_wait_action(policy, &wait, peer);
        if (action == ABORT) return ABORTED;
        if (action == SLEEP) {
            double seconds = MIN_SLEEP_SECONDS + wait.waited / 32;
            if (seconds > MAX_SLEEP_SECONDS) seconds = MAX_SLEEP_SECONDS;
            nanosleep(&(struct timespec){.tv_nsec = seconds * 1e9}, NULL);
        }
    }
}
