"""The CPU back end: kernels written in TVM's tensor IR, and a launch plan that one call replays."""
