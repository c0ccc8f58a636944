"""The load balancer. It sends each request to a prefill and a decode worker, and relays the answer.

To follow a request, read these in order:

1. `routes.py`: the table of routes, which `http/server.py` serves.
2. `proxy/relay.py`: the request from its body to its end. It waits in `proxy/admission.py`, and gets its two workers
   from `policy/placement.py`.
3. `proxy/attempt.py`: one try, which posts a `proxy/leg.py` to each worker and passes the decode worker's events to
   `http/client_stream.py`.

`app.py` starts a balancer, and `state.py` holds what its routes share. The packages, each of which imports only from
those after it:

- `admin/`: the routes that take no prompt, and the live page.
- `autobalance/`: switches workers to the role that is the bottleneck.
- `proxy/`: relays requests, with retries, failover and migration.
- `telemetry/`: metrics, the request log and traces.
- `policy/`: chooses the workers for a request.
- `workers/`: which workers there are, their health, and which of them can pair.
- `http/`: all the HTTP that is written by hand.
- `guards/`: the rules for keys, origins and request bodies, which workers use too.
- `protocol/`: what the balancer and a worker say to each other.

Nothing here imports `pdserve`.
"""
