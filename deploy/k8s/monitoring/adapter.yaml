# Values for the prometheus-adapter chart. They give the autoscalers their three signals.
rules:
  custom:
    - seriesQuery: '{__name__=~"pdserve_(backlog_tokens|pool_use)",namespace!="",pod!=""}'
      resources:
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: 'pdserve_time_per_token_seconds_count{namespace!="",pod!=""}'
      resources:
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      name: {matches: ".*", as: pdserve_seconds_per_token}
      # An idle worker gives 0. Without a value, it would keep the autoscaler from scaling down.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(pdserve_time_per_token_seconds_sum{<<.LabelMatchers>>}[1m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m])), 0.001)
