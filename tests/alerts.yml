rule_files: [../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'maculens_workers{job="kubernetes-pods"}', values: "2x10 stale" }
      - { series: maculens_watch_last_search_timestamp_seconds, values: "0+60x10 stale" }
      - { series: maculens_watch_oldest_waiting_seconds, values: "30x5 60+60x25" }
      - { series: 'maculens_watch_failures_total{code="pacs_failed"}', values: "0x10 2+2x20" }
      - { series: 'maculens_problems_total{code="internal_error"}', values: "0x10 1+1x20" }
      - { series: 'maculens_problems_total{code="overloaded"}', values: "0x10 9+9x20" }
      - { series: 'maculens_problems_total{code="damaged_image"}', values: "0+9x30" }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 9m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="MaculensDown"}', value: 1 }
          - { labels: '{alertname="MaculensErrors"}', value: 1 }
          - { labels: '{alertname="MaculensOverloaded"}', value: 1 }
          - { labels: '{alertname="MaculensWatcherBlind"}', value: 1 }
          - { labels: '{alertname="MaculensStudiesWaiting"}', value: 1 }
          - { labels: '{alertname="MaculensWatcherFailures"}', value: 1 }

  # Three steady days, and one on which fewer eyes are referred and more are unreadable.
  - interval: 1h
    input_series:
      - series: maculens_analyses_total{model="oct",status="ok",referred="true"}
        values: 0+10x72 722+2x24
      - series: maculens_analyses_total{model="oct",status="ok",referred="false"}
        values: 0+10x97
      - series: maculens_analyses_total{model="oct",status="ungradable",referred="true"}
        values: 0+1x72 77+5x24
    promql_expr_test:
      - { expr: 'ALERTS{model="oct"}', eval_time: 72h, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing", model="oct"})
        eval_time: 96h
        exp_samples:
          - { labels: '{alertname="MaculensReferralDrift"}', value: 1 }
          - { labels: '{alertname="MaculensUngradableDrift"}', value: 1 }
