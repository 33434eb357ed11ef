// What the generated kernels call.
#include <stdint.h>

__device__ inline void specc_synchronise() { __syncthreads(); }

// The value of the thread whose number differs from this one's by the bit `distance`.
template <typename T> __device__ inline T specc_exchange(T value, int distance) {
    if (distance < 32) return __shfl_xor_sync(~0u, value, distance);
    __shared__ T values[SPECC_THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    return values[threadIdx.x ^ distance];
}
