"""The lasso and its solvers."""
