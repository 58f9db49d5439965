"""`ftcli export` writes a run's model in the form that a server takes, and tries it in that server."""
