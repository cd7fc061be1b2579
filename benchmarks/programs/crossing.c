/* The floor under an all-reduce of two ranks: each core must read as many bytes as the buffer has that
 * the other core wrote. Arguments are sizes in bytes. Prints "size microseconds" for each: the time
 * for one cache line to cross, and then for the bytes at the best rate found. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LINE = 64, ROUNDS = 201, MEETINGS = 20000, LEAST_BYTES = 16 << 10, MOST_BYTES = 4 << 20 };
static _Alignas(4096) char buffers[2][MOST_BYTES];
static _Alignas(4096) struct { _Alignas(256) _Atomic uint64_t turn; } flags[2];
static double hop_us[2], us_per_byte[2] = {1, 1};
static int cores[2];

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void meet(int me) {
    uint64_t turn = ++flags[me].turn;
    while (flags[!me].turn < turn) {}
}

static void *measure(void *side) {
    int me = (intptr_t)side;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cores[me], &own);
    sched_setaffinity(0, sizeof own, &own);
    /* One line that goes back and forth, each core writing where it has just read. */
    static _Alignas(4096) _Atomic uint64_t ball;
    meet(me);
    double start = now_us();
    for (uint64_t hit = me; hit < MEETINGS; hit += 2)
        for (uint64_t seen = hit; !atomic_compare_exchange_weak(&ball, &seen, hit + 1);) seen = hit;
    hop_us[me] = (now_us() - start) / MEETINGS;
    for (size_t bytes = LEAST_BYTES; bytes <= MOST_BYTES; bytes *= 2) {
        double times[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) {
            memset(buffers[me], round + 1, bytes);
            meet(me);
            start = now_us();
            for (size_t at = 0; at < bytes; at += LINE) (void)*(volatile char *)(buffers[!me] + at);
            times[round] = now_us() - start;
            meet(me);
        }
        qsort(times, ROUNDS, sizeof *times, ascending);
        if (times[ROUNDS / 2] / bytes < us_per_byte[me]) us_per_byte[me] = times[ROUNDS / 2] / bytes;
    }
    return NULL;
}

int main(int argc, char **argv) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    if (CPU_COUNT(&allowed) < 2) return fputs("this needs two cores\n", stderr), 1;
    for (int core = 0, found = 0; found < 2; core++)
        if (CPU_ISSET(core, &allowed)) cores[found++] = core;
    pthread_t other;
    pthread_create(&other, NULL, measure, (void *)1);
    measure(0);
    pthread_join(other, NULL);
    double rate = us_per_byte[us_per_byte[1] < us_per_byte[0]];
    for (int argument = 1; argument < argc; argument++)
        printf("%s %g\n", argv[argument], hop_us[0] + atol(argv[argument]) * rate);
}
