"""Where the weights live and how gradients become an update."""
