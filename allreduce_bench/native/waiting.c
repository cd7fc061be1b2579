/* A wait spins, then yields, then sleeps, and now and then asks whether to go on. */
#include <sched.h>
#include <string.h>
#include <time.h>

#include "native.h"

static const double ASKING_SECONDS = 0.02, SHORTEST_SLEEP_SECONDS = 0.0002, LONGEST_SLEEP_SECONDS = 0.002;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

Next after_a_failed_poll(const Patience *patience, Wait *wait, size_t awaited_rank) {
    if (wait->polls++ < patience->spins) return POLL_AGAIN;
    if (!wait->start) wait->start = now();
    wait->waited = now() - wait->start;
    if (wait->waited - wait->last_asked > ASKING_SECONDS) {
        wait->last_asked = wait->waited;
        if (patience->should_give_up(patience->context, awaited_rank, wait->waited)) return GIVE_UP;
    }
    if (wait->waited >= patience->awake_seconds) return SLEEP;
    sched_yield();
    return POLL_AGAIN;
}

/* MPI_Wait would spin for ever. Nothing wakes this, so its sleeps are a small part of its wait. */
int wait_for_request(const Patience *patience, int (*mpi_test)(void *, int *, void *), void *request,
                     void *status, size_t peer) {
    for (Wait wait = {0};;) {
        /* One test moves MPI on by one message, so try a few each time. */
        for (int tries = 0; tries < 8; tries++) {
            int done, error = mpi_test(request, &done, status);
            if (error || done) return error;
        }
        Next next = after_a_failed_poll(patience, &wait, peer);
        if (next == GIVE_UP) return GAVE_UP;
        if (next == SLEEP) {
            double seconds = SHORTEST_SLEEP_SECONDS + wait.waited / 32;
            if (seconds > LONGEST_SLEEP_SECONDS) seconds = LONGEST_SLEEP_SECONDS;
            nanosleep(&(struct timespec){.tv_nsec = seconds * 1e9}, NULL);
        }
    }
}

int require_equal(const void *a, const void *b, size_t bytes, int error) {
    return memcmp(a, b, bytes) ? error : 0;
}
