groups:
  - name: maculens
    rules:
      # By a metric of the service's own, since each Prometheus names its jobs in its own way.
      - alert: MaculensDown
        expr: absent(maculens_workers)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: No replica answers. }

      - alert: MaculensErrors
        expr: >
          sum by (code) (
            increase(maculens_problems_total{code=~"internal_error|pacs_failed|pacs_timeout"}[10m])
          ) > 2
        labels: { severity: critical }
        annotations: { summary: "Requests fail with {{ $labels.code }}." }

      - alert: MaculensOverloaded
        expr: sum(rate(maculens_problems_total{code="overloaded"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: Requests are turned away. Add replicas. }

      # It remembers a watcher for a day, and so also fires when one has gone.
      - alert: MaculensWatcherBlind
        expr: time() - max(max_over_time(maculens_watch_last_search_timestamp_seconds[1d])) > 300
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The watcher is down, or cannot search the PACS." }

      - alert: MaculensStudiesWaiting
        expr: max(maculens_watch_oldest_waiting_seconds) > 900
        labels: { severity: critical }
        annotations: { summary: A study has had no report for 15 minutes. }

      - alert: MaculensWatcherFailures
        expr: sum(increase(maculens_watch_failures_total[10m])) > 2
        for: 10m
        labels: { severity: warning }
        annotations: { summary: The watcher keeps failing. Its log says why. }

      # The last day against the week before it, once both have enough images to mean something.
      - record: maculens:analyses:1d
        expr: sum by (model, status, referred) (increase(maculens_analyses_total{model!="none"}[1d]))
      - record: maculens:analyses:week_before
        expr: >
          sum by (model, status, referred) (
            increase(maculens_analyses_total{model!="none"}[7d] offset 1d)
          )

      - alert: MaculensReferralDrift
        expr: >
          abs(
            sum by (model) (maculens:analyses:1d{status="ok", referred="true"})
              / (sum by (model) (maculens:analyses:1d{status="ok"}) >= 100)
            - sum by (model) (maculens:analyses:week_before{status="ok", referred="true"})
              / (sum by (model) (maculens:analyses:week_before{status="ok"}) >= 100)
          ) > 0.15
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The referral rate of {{ $labels.model }} has moved. Check for a new camera or export."

      - alert: MaculensUngradableDrift
        expr: >
          sum by (model) (maculens:analyses:1d{status!="ok"})
            / (sum by (model) (maculens:analyses:1d) >= 100)
          - sum by (model) (maculens:analyses:week_before{status!="ok"})
            / (sum by (model) (maculens:analyses:week_before) >= 100)
          > 0.08
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "More images for {{ $labels.model }} get no diagnosis. Check the lens and the flash."
