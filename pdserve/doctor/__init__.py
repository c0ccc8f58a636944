"""`pdserve doctor`: what works on this machine, and how fast its link to a worker is."""
