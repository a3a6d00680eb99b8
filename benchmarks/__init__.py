"""Measures text-gen beside other servers. Run it with `make bench`."""
