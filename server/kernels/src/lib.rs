//! CPU kernels for transformer inference.
