"""The token cache, and the splits and the order in which its rows are trained."""
