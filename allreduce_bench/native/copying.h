/* Ways of moving bytes between the window and a caller's arrays, which may be in any cache or none. */
#pragma once
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "native.h"

enum { LINE = 64, BLOCK_BYTES = 512, AHEAD_BYTES = 2048 };
typedef enum {
    WHOLE,       /* a piece at a time */
    PREFETCHING, /* a little at a time, while later lines of the arrays are on their way */
    STREAMING,   /* the same, but results go past the cache, and their old contents are not read */
    MANNER_COUNT,
} Manner;

/* Gets a line that another core wrote, and the right to write it, in one exchange. */
static inline void fetch_to_write(const char *line) {
#ifdef __x86_64__
    __asm__("prefetchw %0" ::"m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* The processor's own prefetcher stops at the end of each page. Either array may be NULL. */
static inline void fetch_ahead(const char *source, const char *target) {
    for (size_t at = AHEAD_BYTES; at < AHEAD_BYTES + BLOCK_BYTES; at += LINE) {
        if (source) __builtin_prefetch(source + at, 0, 2);
        if (target) __builtin_prefetch(target + at, 0, 3);
    }
}

/* Stores past the cache, where the processor can. `to` starts a line. */
static inline void stream_line(char *to, const char *from) {
#ifdef __x86_64__
    for (size_t at = 0; at < LINE; at += 16)
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
#else
    memcpy(to, from, LINE);
#endif
}

/* Release order does not cover streaming stores. */
static inline void finish_copies(Manner manner) {
#ifdef __x86_64__
    if (manner == STREAMING) _mm_sfence();
#endif
}

enum { FROM_ARRAY = 1, TO_ARRAY = 2 };

__attribute__((always_inline))
static inline void copy(Manner manner, int ends, char *to, const char *from, size_t bytes) {
    if (manner == WHOLE) {
        memcpy(to, from, bytes);
        return;
    }
    int streams = manner == STREAMING && ends & TO_ARRAY;
    size_t at = streams ? smaller(bytes, -(uintptr_t)to % LINE) : 0;
    if (at) memcpy(to, from, at);
    for (; at + LINE <= bytes; at += LINE) {
        if (ends & FROM_ARRAY) __builtin_prefetch(from + at + AHEAD_BYTES, 0, 2);
        if (ends & TO_ARRAY && !streams) __builtin_prefetch(to + at + AHEAD_BYTES, 0, 3);
        if (streams) stream_line(to + at, from + at);
        else memcpy(to + at, from + at, LINE);
    }
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

/* trials.c. Which manner is quickest depends on the processor, and on what the caller has left in
 * the caches. So for each kind of call, a few in every so many try each. */
enum { CALLS_PER_MANNER = 3, TRIAL_CALLS = CALLS_PER_MANNER * MANNER_COUNT };
enum { LEAST_TRIED_SHIFT = 16, SIZE_CLASSES = 16 };
typedef struct {
    size_t calls;
    double seconds_per_byte[MANNER_COUNT];
} Trial;

typedef struct {
    Manner manner;
    Trial *trial; /* NULL unless this call is timed */
    double start;
} Attempt;

Attempt attempt_in_trial(Trial by_size[SIZE_CLASSES], size_t bytes, int may_stream);
void score(Attempt attempt, size_t bytes);

static inline Attempt next_attempt(Trial by_size[SIZE_CLASSES], size_t bytes, int may_stream) {
    return bytes >> LEAST_TRIED_SHIFT ? attempt_in_trial(by_size, bytes, may_stream) : (Attempt){WHOLE};
}

static inline void end_attempt(Attempt attempt, size_t bytes) {
    finish_copies(attempt.manner);
    if (attempt.trial) score(attempt, bytes);
}
