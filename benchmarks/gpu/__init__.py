"""Checks and measures the whole server on a GPU. `make gpu-kit` packs it for a host with no network and no Rust."""
