"""A worker's HTTP process: routes, templates and tokenizing. The model runs in a child process."""
