"""Models that have no native family run on transformers' own code.

Where a model's attention can be swapped for ours, it batches and splits like a native one (`paged`). Any other model
keeps transformers' cache, one for each request (`own_cache`). `source` finds the class, which for a wrapper is that of
its text model where there is one, and `survey` tells the check which way a model will take.
"""
