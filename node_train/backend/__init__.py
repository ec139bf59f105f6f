"""All that a new release of JAX, XLA, diffrax, glibc or the NVIDIA driver can break."""
