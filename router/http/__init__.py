"""All the HTTP that the balancer writes by hand, where aiohttp's usual way is too slow or acts too early.

- `server`: checks the guards, and finds a request's route.
- `body`: reads a request's body.
- `client_stream`: writes the answer to the client.
- `worker_client`: the connections that carry a request's legs to workers.
"""
