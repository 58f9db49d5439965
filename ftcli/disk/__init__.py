"""Writing files safely, and knowing afterwards which are ftcli's own."""
