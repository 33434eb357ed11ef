"""The GPUs that cubins are built for."""

# The shared memory that a block may have, on any GPU that runs such a cubin.
ARCHITECTURES = dict.fromkeys(("sm_80", "sm_86", "sm_89"), 99 << 10)
ARCHITECTURES |= {"sm_90": 227 << 10, "sm_100": 227 << 10, "sm_120": 99 << 10}
