// Runs CUDA source on the host. Each thread of a block is a fibre that runs until its next barrier, so a
// missing barrier shows as a wrong value.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(threads)
#define __shared__ static
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
template <typename T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <typename T> T min(T a, T b) { return a < b || b != b ? a : b; }

enum { MOST_THREADS = 128, STACK_BYTES = 1 << 18 };
static jmp_buf scheduler, fibres[MOST_THREADS];
static bool is_running[MOST_THREADS];
static void (*kernel)(const uint64_t *);
static const uint64_t *arguments;

static void __syncthreads() { if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1); }

template <typename T> T __shfl_xor_sync(unsigned, T value, int distance) {
    static T values[MOST_THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    return values[threadIdx.x ^ distance];
}

static void fibre() {
    for (;;) {
        __syncthreads();
        kernel(arguments);
        is_running[threadIdx.x] = false;
    }
}

__attribute__((constructor)) static void make_fibres() {
    static char stacks[MOST_THREADS][STACK_BYTES];
    static ucontext_t context;
    for (threadIdx.x = 0; threadIdx.x < MOST_THREADS; threadIdx.x++) {
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
        makecontext(&context, fibre, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

// Fails if some threads of a block end while others wait at a barrier.
extern "C" int launch(void (*entry)(const uint64_t *), const unsigned *grid, unsigned threads, const uint64_t *given) {
    kernel = entry, arguments = given, gridDim = {grid[0], grid[1]};
    for (blockIdx.y = 0; blockIdx.y < grid[1]; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < grid[0]; blockIdx.x++) {
            for (unsigned i = 0; i < threads; i++) is_running[i] = true;
            while (is_running[0]) {
                for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
                    if (!_setjmp(scheduler)) _longjmp(fibres[threadIdx.x], 1);
                for (unsigned i = 0; i < threads; i++)
                    if (is_running[i] != is_running[0]) return 1;
            }
        }
    return 0;
}
