"""`make offline-kit`: one folder from which the GPU check runs on a machine with no network."""
