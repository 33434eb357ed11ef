"""TVM on CUDA: the CPU's kernels with their lanes bound to threads, and its own matmul and attention."""
