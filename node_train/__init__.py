"""Train neural ODEs as fast as a memory budget allows."""
