/* Repeats one x86 INSTRUCTION on registers and does nothing else: the roofline for arithmetic. */
#include <stdint.h>

#ifdef __AVX512F__
typedef int32_t words __attribute__((vector_size(64)));
#else
typedef int32_t words __attribute__((vector_size(32)));
#endif

enum { CHAINS = 12 }; /* enough to hide the latency */

/* Returns the words that each step writes. */
int repeat(int steps) {
    words sums[CHAINS] = {0}, zero = {0};
    while (steps--)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) __asm__ volatile(INSTRUCTION " %1, %1, %0" : "+v"(sums[i]) : "v"(zero));
    return CHAINS * sizeof(words) / sizeof(int32_t);
}
