"""`python -m text_gen`, by which the launcher starts its children."""

import faulthandler

from text_gen.children import main

# A crash in native code then leaves a Python stack among the last lines. Other threads go on running meanwhile, so
# reading their stacks could crash again, and hide the first signal.
faulthandler.enable(all_threads=False)
main()
