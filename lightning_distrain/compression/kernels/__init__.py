"""The quantiser's arithmetic for many matrices at once: in Triton, in Numba, and in torch as the reference."""
