"""`pdserve doctor`: what works on this machine, and how fast its link to a worker is.

checks.py    tries each transfer backend, device and kernel set
link_probe/  measures the link from a running worker, for `--peer`
report.py    prints the results
"""
