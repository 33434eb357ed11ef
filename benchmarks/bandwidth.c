/* Reads memory and does nothing else: the roofline for decoding. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

/* Takes `streams` equal parts of the bytes in turns, fetching `distance` bytes ahead of each. */
uint64_t read_all(const char *start, size_t size, size_t streams, size_t distance) {
    size_t part = size / streams / (2 * sizeof(line)) * 2 * sizeof(line);
    line total = {0};
    for (size_t at = 0; at < part; at += 2 * sizeof(line))
        for (size_t stream = 0; stream < streams; stream++) {
            const char *next = start + stream * part + at;
            if (distance) {
                __builtin_prefetch(next + distance, 0, 2);
                __builtin_prefetch(next + distance + sizeof(line), 0, 2);
            }
            total += ((const line *)next)[0] ^ ((const line *)next)[1];
        }
    uint64_t sum = 0;
    for (size_t lane = 0; lane < 8; lane++) sum += total[lane];
    return sum;
}
