"""From an image's file to the rows that stand for it in the text model. Only `model.py` imports torch."""
