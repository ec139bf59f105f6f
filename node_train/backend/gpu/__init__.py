"""What is particular to an NVIDIA GPU: its pool, its precision, and compiling without one."""
