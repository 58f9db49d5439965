"""`ftcli export`: a run's model in the form that a server takes, proven in that server."""
