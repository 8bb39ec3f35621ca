"""What every Numba kernel builds on: explicit vectors, specialised compilation, and threads."""
