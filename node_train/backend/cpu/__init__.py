"""What is particular to a CPU: the memory of the process, and the kernels that XLA runs."""
