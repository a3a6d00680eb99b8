"""Back ends run the operations that layers ask for: `cpu` on the Rust kernels, and `torch` on any device."""
