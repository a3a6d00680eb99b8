"""`python -m text_gen`, by which the launcher starts its children."""

from text_gen.children import main

main()
