"""Runs the steps that the router sends. It knows nothing of gRPC, and nothing of any one device."""
