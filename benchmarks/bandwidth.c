/* Reads memory and does nothing else: the roofline for decoding. */
#include <stddef.h>
#include <stdint.h>

/* A vector wider than a register would go through the stack, and that would be the limit. */
typedef uint64_t words __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
enum { LINE = 64, STEP = 2 * LINE };

/* Takes `streams` equal parts of the bytes in turns, fetching `distance` bytes ahead of each. */
uint64_t read_all(const char *start, size_t size, size_t streams, size_t distance) {
    size_t part = size / streams / STEP * STEP;
    words total = {0};
    for (size_t at = 0; at < part; at += STEP)
        for (size_t stream = 0; stream < streams; stream++) {
            const char *next = start + stream * part + at;
            if (distance) {
                __builtin_prefetch(next + distance, 0, 2);
                __builtin_prefetch(next + distance + LINE, 0, 2);
            }
            for (size_t i = 0; i < STEP / sizeof(words); i++) total ^= ((const words *)next)[i];
        }
    uint64_t sum = 0;
    for (size_t lane = 0; lane < sizeof(words) / 8; lane++) sum += total[lane];
    return sum;
}
