"""TVM on CUDA: the CPU's kernels with their lanes bound to a block's threads, and its own matmul and attention."""
