/* Finding the quickest manner of copying, from the caller's own calls. */
#include "copying.h"

enum { CALLS_PER_TRIAL = 512, LEAST_STREAMED_BYTES = 512 << 10 };

Attempt attempt_in_trial(Trial by_size[SIZE_CLASSES], size_t bytes, int may_stream) {
    Trial *trial = by_size + smaller(63 - __builtin_clzll(bytes) - LEAST_TRIED_SHIFT, SIZE_CLASSES - 1);
    size_t manners = may_stream && bytes >= LEAST_STREAMED_BYTES ? MANNER_COUNT : STREAMING;
    size_t call = trial->calls++ % CALLS_PER_TRIAL, manner = call / CALLS_PER_MANNER;
    if (manner < manners) {
        if (call % CALLS_PER_MANNER == 0) trial->seconds_per_byte[manner] = 1;
        return (Attempt){manner, trial};
    }
    Manner best = WHOLE;
    for (manner = WHOLE + 1; manner < manners; manner++)
        if (trial->seconds_per_byte[manner] < trial->seconds_per_byte[best]) best = manner;
    return (Attempt){best};
}

void score(Attempt attempt, size_t bytes) {
    double *least = attempt.trial->seconds_per_byte + attempt.manner, found = (now() - attempt.start) / bytes;
    if (found < *least) *least = found;
}
