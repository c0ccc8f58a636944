"""The protocol between the balancer and a worker. Both sides take its names and formats from here.

The balancer sends a client's JSON body to a prefill worker and to a decode worker at once, on the route that the client
called. These two HTTP calls are the request's *legs*. To both bodies it adds SGLang's `bootstrap_host`,
`bootstrap_port` and `bootstrap_room`, by which the workers find each other and hand the KV cache over. The client gets
the decode worker's answer.

That much is what SGLang's routers do too. Most of the rest lets a request outlive its workers:

- `apis`: the routes, and the form that each API gives to errors and streams.
- `response_store`: the stored responses of the Responses API, which whoever faces the client keeps.
- `headers`: what the balancer tells a worker about a leg, and the stage times that come back.
- `stream`: two kinds of comment line that a worker adds to its server-sent events, and that no client sees. The
  *resume log* says what has been generated: the balancer keeps it, and sends it to the next worker after a failure.
  A *control event* asks the balancer to act, for example to migrate the request.
- `health`: the report at `GET /health`, from which the balancer learns a worker's role, model, size and load.
- `errors`: the statuses and messages after which the balancer tries other workers.
- `surrogates`: how both sides read half an emoji in a client's body.
- `metrics`: the labels and buckets that the metrics of both sides share.

A balancer fronts old and new workers together during a rolling upgrade. So nothing here may change its spelling or its
meaning, and whatever is added must be optional for both sides.

This package does no I/O, and imports nothing else of `router`.
"""
