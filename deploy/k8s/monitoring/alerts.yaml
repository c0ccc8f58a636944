# Prometheus rules. docs/guides/operations.md says what to do about each.
groups:
  - name: pdserve
    rules:
      - alert: PdserveBalancerMissing
        expr: absent(pdserve_lb_healthy_workers)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No balancer is being scraped}
      - alert: PdserveRoleMissing
        expr: max by (namespace, job, role) (pdserve_lb_healthy_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No {{ $labels.role }} worker takes requests"}
      - alert: PdserveRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(pdserve_lb_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, job) (rate(pdserve_lb_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail"}
      - alert: PdserveOverloaded
        expr: sum by (namespace, job) (rate(pdserve_lb_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests are being turned away}
      - alert: PdserveAttemptsFailing
        expr: sum by (namespace, job, cause) (rate(pdserve_lb_failed_attempts_total{cause!~"invalid|overloaded"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Attempts keep failing: {{ $labels.cause }}"}
      - alert: PdserveSlowFirstToken
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, le) (rate(pdserve_lb_admission_seconds_bucket[5m]))) > 10
          or histogram_quantile(0.9, sum by (namespace, job, le) (rate(pdserve_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenth of requests wait over {{ $value | humanizeDuration }} for their first token"}
      - alert: PdservePreempting
        expr: rate(pdserve_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The pool of {{ $labels.instance }} is too small for its requests"}
      - alert: PdserveQuarantine
        expr: min_over_time(pdserve_pool_quarantined_tokens[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} holds pages that a silent peer may still write to"}
      - alert: PdserveCorruption
        expr: increase(pdserve_transfer_corruptions_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "State reached {{ $labels.instance }} with a wrong checksum"}
