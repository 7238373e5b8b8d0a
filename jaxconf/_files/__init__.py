"""Files of arrays, which know nothing of what the arrays mean."""
