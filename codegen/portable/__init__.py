"""The round for other toolchains: one sequence, fixed shapes, explicit state, and only standard ops."""
