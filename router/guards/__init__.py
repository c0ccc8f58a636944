"""The rules that all our HTTP servers share: the balancer, a worker and a bootstrap server.

- `origins`: which web pages and host names are admitted.
- `access`: which key a route needs.
- `uploads`: the memory budget and the deadline for request bodies.
- `refusal`: the error that these raise.

They know no HTTP framework.
"""
