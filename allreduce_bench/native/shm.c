/* All-reduce among the ranks of one host, through a window of shared memory.
 *
 * A rank publishes data by raising a counter with release order, and readers load it with acquire
 * order. Counters only grow, so nothing is ever reset. A cache line is cheapest to write for the
 * core that read it last, so results go back into the slot that the inputs came from.
 *
 * The window holds a barrier counter per rank, then two mailboxes per rank, then two sets of a
 * slot per pair of ranks. Using the two sets in turn lets a rank start the next round while
 * others still read the last. */
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "native.h"

enum {
    LINE = 64,
    COUNTER_SPACING = 4 * LINE, /* prefetchers fetch neighbouring lines together */
    MAILBOX_BYTES = 32 << 10,
    PAGE = 4096,
    BLOCK_BYTES = 512, /* small enough to stay in L1 between the sum and its copies */
};
typedef _Atomic uint64_t Counter;

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static Counter *barrier_counter(const Team *team, size_t rank) {
    return (Counter *)(team->window + rank * COUNTER_SPACING);
}

/* Mailboxes pass on by one rank each time round, so with two ranks each writes where it read. */
static char *mailbox(const Team *team, size_t rank) {
    size_t turn = team->exchanges, box = turn % 2 * team->size + (rank + turn / 2) % team->size;
    return team->window + team->size * COUNTER_SPACING + box * (COUNTER_SPACING + MAILBOX_BYTES);
}

static char *slot(const Team *team, size_t from, size_t to) {
    size_t index = (team->pieces % 2 * team->size + from) * team->size + to;
    return team->window + shm_window_bytes(team->size, 0) + index * team->piece_bytes;
}

size_t shm_window_bytes(size_t ranks, size_t piece_bytes) {
    return ranks * (3 * COUNTER_SPACING + 2 * MAILBOX_BYTES + 2 * ranks * piece_bytes);
}

static void wait_for(const Team *team, Counter *counter, uint64_t value) {
    for (size_t spins = 0; atomic_load_explicit(counter, memory_order_acquire) < value; spins++) {
        if (spins >= team->spins) sched_yield();
#if defined __x86_64__
        _mm_pause();
#elif defined __aarch64__
        __asm__ volatile("yield");
#endif
    }
}

static void barrier(Team *team) {
    atomic_store_explicit(barrier_counter(team, team->rank), ++team->barriers, memory_order_release);
    for (size_t rank = 0; rank < team->size; rank++)
        if (rank != team->rank) wait_for(team, barrier_counter(team, rank), team->barriers);
}

/* Streaming stores bypass the cache, which saves reading each line before overwriting it. */
static void deliver(const Reduction *how, char *to, const char *from, size_t bytes) {
#ifdef __x86_64__
    if (how->streaming && (uintptr_t)to % LINE == 0) {
        size_t whole = bytes / LINE * LINE;
        for (size_t line = 0; line < whole; line += LINE)
            for (size_t i = line; i < line + LINE; i += 16)
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        if (whole == bytes) return;
        to += whole, from += whole, bytes -= whole;
    }
#endif
    memcpy(to, from, bytes);
}

/* Release order does not cover streaming stores. */
static void finish_delivery(const Reduction *how) {
#ifdef __x86_64__
    if (how->streaming) _mm_sfence();
#endif
}

/* Where rank `rank`'s chunk of `bytes` starts. Chunks are whole cache lines, but for the last. */
static size_t chunk_start(const Team *team, size_t rank, size_t bytes) {
    return smaller(bytes, (bytes + team->size * LINE - 1) / (team->size * LINE) * LINE * rank);
}

/* Small messages, in one round: everyone posts its input, and sums all of them in rank order. */
static void exchange(Team *team, const Reduction *how, const char *in, char *out, size_t bytes) {
    size_t count = bytes / how->itemsize;
    size_t offset = bytes <= LINE - sizeof(Counter) ? sizeof(Counter) : COUNTER_SPACING;
    uint64_t turn = ++team->exchanges;
    char *own = mailbox(team, team->rank);
    memcpy(own + offset, in, bytes);
    atomic_store_explicit((Counter *)own, turn, memory_order_release);
    const char *sum = NULL;
    for (size_t rank = 0; rank < team->size; rank++) {
        char *box = mailbox(team, rank);
        if (rank != team->rank) wait_for(team, (Counter *)box, turn);
        int input_intact = rank < 2 || in != out;
        const char *term = rank == team->rank && input_intact ? in : box + offset;
        if (sum && out) how->combine(sum, term, out, count);
        sum = sum ? out : term;
    }
    if (out && how->divide) how->divide(out, count, team->size);
}

/* One piece of a large message: hand each rank its chunk, sum one's own, collect the others. */
static void reduce_piece(Team *team, const Reduction *how, const char *in, char *out, size_t bytes) {
    size_t me = team->rank, size = team->size;
    team->pieces++;
    for (size_t step = 1; step < size; step++) {
        size_t peer = (me + step) % size, start = chunk_start(team, peer, bytes);
        memcpy(slot(team, me, peer), in + start, chunk_start(team, peer + 1, bytes) - start);
    }
    barrier(team);
    size_t start = chunk_start(team, me, bytes), length = chunk_start(team, me + 1, bytes) - start;
    char *sums = slot(team, (me + 1) % size, me);
    for (size_t at = 0; at < length; at += BLOCK_BYTES) {
        size_t block = smaller(BLOCK_BYTES, length - at), count = block / how->itemsize;
        how->combine(in + start + at, sums + at, sums + at, count);
        for (size_t step = 2; step < size; step++)
            how->combine(sums + at, slot(team, (me + step) % size, me) + at, sums + at, count);
        if (how->divide) how->divide(sums + at, count, size);
        if (out) deliver(how, out + start + at, sums + at, block);
    }
    barrier(team);
    for (size_t step = 1; out && step < size; step++) {
        size_t peer = (me + step) % size, start = chunk_start(team, peer, bytes);
        deliver(how, out + start, slot(team, (peer + 1) % size, peer),
                chunk_start(team, peer + 1, bytes) - start);
    }
}

/* For ordinary memory and two ranks or more. A rank that needs no result gives NULL for `out`. */
int shm_allreduce(Team *team, const Reduction *how, const char *in, char *out, size_t bytes) {
    if (bytes * (team->size - 1) <= MAILBOX_BYTES) {
        exchange(team, how, in, out, bytes);
        return 0;
    }
    size_t stride = team->size * team->piece_bytes;
    for (size_t at = 0; at < bytes; at += stride)
        reduce_piece(team, how, in + at, out ? out + at : NULL, smaller(stride, bytes - at));
    finish_delivery(how);
    return 0;
}

/* For buffers that every rank can see: rank r's lie `r * stride` beyond rank 0's. */
int shm_allreduce_resident(Team *team, const Reduction *how, const char *first_in, char *first_out,
                           size_t stride, size_t bytes) {
    size_t me = team->rank, size = team->size;
    if (bytes <= BLOCK_BYTES)
        return shm_allreduce(team, how, first_in + me * stride, first_out + me * stride, bytes);
    _Alignas(LINE) char sums[BLOCK_BYTES];
    size_t end = chunk_start(team, me + 1, bytes);
    barrier(team);
    for (size_t at = chunk_start(team, me, bytes); at < end; at += BLOCK_BYTES) {
        size_t block = smaller(BLOCK_BYTES, end - at), count = block / how->itemsize;
        /* The processor's own prefetcher stops at the end of each page. */
        for (size_t rank = 0; how->streaming && rank < size; rank++)
            for (size_t line = 0; line < block; line += LINE)
                __builtin_prefetch(first_in + rank * stride + at + line + PAGE, 0, 2);
        for (size_t rank = 1; rank < size; rank++)
            how->combine(rank == 1 ? first_in + at : sums, first_in + rank * stride + at, sums, count);
        if (how->divide) how->divide(sums, count, size);
        for (size_t rank = 0; rank < size; rank++)
            deliver(how, first_out + rank * stride + at, sums, block);
    }
    finish_delivery(how);
    barrier(team);
    return 0;
}

/* From rank 0 to the rest. */
int shm_broadcast(Team *team, char *data, size_t bytes) {
    size_t stride = team->size * team->piece_bytes;
    for (size_t at = 0; at < bytes; at += stride) {
        team->pieces++;
        if (team->rank == 0) memcpy(slot(team, 0, 0), data + at, smaller(stride, bytes - at));
        barrier(team);
        if (team->rank != 0) memcpy(data + at, slot(team, 0, 0), smaller(stride, bytes - at));
    }
    return 0;
}
