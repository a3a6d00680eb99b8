"""Samples and scores many rows at once on the device, by the rules and with the noise of the CPU's sampler.

The host knows each row's parameters, so it queues only the passes that some row asks for.
"""
