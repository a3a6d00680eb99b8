"""Back ends run the operations that layers ask for: `cpu` on the Rust kernels, `eager` in plain torch."""
