"""What the balancer tells of its requests.

- `record`: the times, attempts and outcome of one request.
- `request_log`: the open and the recent records. It feeds the other two, the log and the live page.
- `metrics`: for Prometheus.
- `tracing`: for OpenTelemetry, which is imported only with --otlp-endpoint.
"""
