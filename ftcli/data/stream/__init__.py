"""Sources that are too large to tokenise first: they are read a buffer at a time, while the run trains."""
