"""`ftcli doctor`: really running each part of ftcli on this machine, with random models and no network."""
