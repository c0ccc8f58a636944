"""`make gpu-check`: runs the tests and measurements that need a GPU, part by part, and saves results as it goes."""
