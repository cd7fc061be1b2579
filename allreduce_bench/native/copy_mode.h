/* The ways to copy bytes between the window and a caller's arrays, which may be in any cache or none. */
#pragma once
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "native.h"

enum { LINE = 64, BLOCK_BYTES = 512, AHEAD_BYTES = 2048 };
typedef enum {
    PLAIN,       /* memcpy of a whole piece */
    PREFETCHING, /* a cache line at a time, while later lines of the arrays are prefetched */
    STREAMING,   /* the same, but results bypass the cache, and their old contents are not read */
    COPY_MODE_COUNT,
} CopyMode;

/* Fetches a cache line that another core wrote, and the right to write it, in one exchange. */
static inline void prefetch_for_write(const char *line) {
#ifdef __x86_64__
    __asm__("prefetchw %0" ::"m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* Prefetches a later block of each array that is not NULL. The processor's prefetcher stops at each page. */
static inline void prefetch_block_ahead(const char *source, const char *target) {
    for (size_t at = AHEAD_BYTES; at < AHEAD_BYTES + BLOCK_BYTES; at += LINE) {
        if (source) __builtin_prefetch(source + at, 0, 2);
        if (target) __builtin_prefetch(target + at, 0, 3);
    }
}

/* Copies one line, bypassing the cache where the processor can. `to` must be aligned to a line. */
static inline void stream_line(char *to, const char *from) {
#ifdef __x86_64__
    for (size_t at = 0; at < LINE; at += 16)
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
#else
    memcpy(to, from, LINE);
#endif
}

enum { FROM_ARRAY = 1, TO_ARRAY = 2 }; /* which sides of a copy are a caller's array, not the window */

__attribute__((always_inline))
static inline void copy(CopyMode mode, int array_sides, char *to, const char *from, size_t bytes) {
    if (mode == PLAIN) {
        memcpy(to, from, bytes);
        return;
    }
    int streams = mode == STREAMING && array_sides & TO_ARRAY;
    size_t at = streams ? smaller(bytes, -(uintptr_t)to % LINE) : 0;
    if (at) memcpy(to, from, at);
    for (; at + LINE <= bytes; at += LINE) {
        if (array_sides & FROM_ARRAY) __builtin_prefetch(from + at + AHEAD_BYTES, 0, 2);
        if (array_sides & TO_ARRAY && !streams) __builtin_prefetch(to + at + AHEAD_BYTES, 0, 3);
        if (streams) stream_line(to + at, from + at);
        else memcpy(to + at, from + at, LINE);
    }
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

/* Which mode is quickest depends on the processor, and on what the caller has left in the caches. So for
 * each kind and size of call, the first few calls in every CALLS_PER_TRIAL time each mode. */
enum { CALLS_PER_MODE = 3, TRIAL_CALLS = CALLS_PER_MODE * COPY_MODE_COUNT, CALLS_PER_TRIAL = 512 };
enum { MIN_TRIAL_BYTES_LOG2 = 16, SIZE_CLASSES = 16, MIN_STREAMED_BYTES = 512 << 10 };
typedef struct {
    size_t calls;
    double seconds_per_byte[COPY_MODE_COUNT];
} CopyTrial;

typedef struct {
    CopyMode mode;
    CopyTrial *trial; /* NULL unless this call is timed */
    double start;
} CopyChoice;

/* Returns the mode that is due to be timed, or else the quickest so far. */
static inline CopyChoice choose_copy_mode(CopyTrial by_size[SIZE_CLASSES], size_t bytes, int may_stream) {
    if (!(bytes >> MIN_TRIAL_BYTES_LOG2)) return (CopyChoice){PLAIN};
    CopyTrial *trial = by_size + smaller(63 - __builtin_clzll(bytes) - MIN_TRIAL_BYTES_LOG2, SIZE_CLASSES - 1);
    size_t modes = may_stream && bytes >= MIN_STREAMED_BYTES ? COPY_MODE_COUNT : STREAMING;
    size_t call = trial->calls++ % CALLS_PER_TRIAL, mode = call / CALLS_PER_MODE;
    if (mode < modes) {
        if (call % CALLS_PER_MODE == 0) trial->seconds_per_byte[mode] = 1;
        return (CopyChoice){mode, trial};
    }
    CopyMode best = PLAIN;
    for (mode = PLAIN + 1; mode < modes; mode++)
        if (trial->seconds_per_byte[mode] < trial->seconds_per_byte[best]) best = mode;
    return (CopyChoice){best};
}

/* Starts a timed call's clock. Call it after the first turn, to leave out the wait for a late rank. */
static inline void start_copying(CopyChoice *choice) {
    if (choice->trial) choice->start = monotonic_seconds();
}

/* Fences streaming stores, which release order does not cover, and records a timed call's rate. */
static inline void finish_copying(CopyChoice choice, size_t bytes) {
#ifdef __x86_64__
    if (choice.mode == STREAMING) _mm_sfence();
#endif
    if (!choice.trial) return;
    double *best = choice.trial->seconds_per_byte + choice.mode;
    double measured = (monotonic_seconds() - choice.start) / bytes;
    if (measured < *best) *best = measured;
}
