"""Work on several devices, hosts and threads."""
