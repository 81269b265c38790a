# Edit dashboards/prometheus/rules.yaml; `python -m dashboards.build` copies it into the Helm chart.
# `namespace` keeps deployments apart on Kubernetes, and is simply absent elsewhere.
# The comment above each rule describes it in docs/reference/metrics.md.
groups:
  - name: itemfold.recording
    rules:
      # Input records a second, by verdict.
      - record: job_verdict:itemfold_records:rate5m
        expr: sum by (namespace, job, verdict) (rate(itemfold_records_total[5m]))
      # The share of all copies of items that are dropped as echoes.
      - record: job:itemfold_echoes_per_copy:ratio_rate5m
        expr: |
          sum by (namespace, job) (rate(itemfold_echoes_total[5m]))
          / (
            sum by (namespace, job) (rate(itemfold_echoes_total[5m]))
            + sum by (namespace, job) (rate(itemfold_items_total[5m]))
          )
      # Bytes a second in the echoes that are dropped.
      - record: job:itemfold_suppressed_bytes:rate5m
        expr: sum by (namespace, job) (rate(itemfold_suppressed_bytes_total[5m]))
      # The 99th percentile of latency.
      - record: job:itemfold_end_to_end_latency_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (namespace, job, le) (rate(itemfold_end_to_end_latency_seconds_bucket[5m])))
      # A partition's lag, whichever instance has the partition.
      - record: job_partition:itemfold_lag_records:max
        expr: max by (namespace, job, partition) (itemfold_lag_records)
      # The calls that wait for an answer.
      - record: job:itemfold_waiting_calls:sum
        expr: sum by (namespace, job) (itemfold_waiting_calls)

  - name: itemfold.alerts
    rules:
      # A process cannot be scraped for 5 minutes.
      - alert: ItemfoldDown
        expr: up{job=~".*itemfold.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} does not answer."
          runbook: docs/runbook.md#itemfolddown
      # A partition has lag that has not fallen once in 10 minutes.
      - alert: ItemfoldStalled
        expr: |
          itemfold_lag_records > 0
          and resets(itemfold_lag_records[5m]) == 0
          unless itemfold_restoring == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Partition {{ $labels.partition }} has input waiting, and its lag never falls."
          runbook: docs/runbook.md#itemfoldstalled
      # A partition's lag is over 10,000 and rising for 15 minutes.
      - alert: ItemfoldLagGrowing
        expr: |
          job_partition:itemfold_lag_records:max > 10000
          and deriv(job_partition:itemfold_lag_records:max[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Partition {{ $labels.partition }} is falling further behind."
          runbook: docs/runbook.md#itemfoldlaggrowing
      # The restore of a partition's state makes no progress for 10 minutes.
      - alert: ItemfoldRestoreStuck
        expr: itemfold_restoring == 1 and resets(itemfold_restore_remaining_records[5m]) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The restore of partition {{ $labels.partition }} makes no progress."
          runbook: docs/runbook.md#itemfoldrestorestuck
      # Instances keep taking partitions from each other for 10 minutes.
      - alert: ItemfoldFencingLoop
        expr: sum by (namespace, job) (increase(itemfold_fencings_total[5m])) > 2
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Instances keep taking partitions from each other.
          runbook: docs/runbook.md#itemfoldfencingloop
      # A record was rejected in the last 15 minutes.
      - alert: ItemfoldDeadLetters
        expr: sum by (namespace, job, reason) (increase(itemfold_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Records were rejected as {{ $labels.reason }}."
          runbook: docs/runbook.md#itemfolddeadletters
      # A record made itemfold raise an exception in the last 15 minutes.
      - alert: ItemfoldRuleFailed
        expr: sum by (namespace, job) (increase(itemfold_dead_letters_total{reason="rule_failed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A record made a rule fail, and its session is incomplete.
          runbook: docs/runbook.md#itemfoldrulefailed
      # A timeline was marked incomplete in the last 15 minutes.
      - alert: ItemfoldIncompleteHistories
        expr: sum by (namespace, job, reason) (increase(itemfold_incomplete_timelines_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Timelines were marked incomplete: {{ $labels.reason }}."
          runbook: docs/runbook.md#itemfoldincompletehistories
      # The hourly minimum of waiting calls rises for 3 hours.
      - alert: ItemfoldWaitingCallsLeaking
        # A busy hour raises the peaks. Only a leak raises the floor, hour after hour.
        expr: |
          min_over_time(job:itemfold_waiting_calls:sum[1h])
          > min_over_time(job:itemfold_waiting_calls:sum[1h] offset 1h) + 10
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: More and more tool calls wait for an answer.
          runbook: docs/runbook.md#itemfoldwaitingcallsleaking
      # A session opened on the wrong partition in the last 15 minutes.
      - alert: ItemfoldMisplacedSessions
        expr: sum by (namespace, job) (increase(itemfold_misplaced_sessions_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A publisher uses another partitioner, which can split sessions.
          runbook: docs/runbook.md#itemfoldmisplacedsessions
      # A cache's lag is over 1,000 for 15 minutes.
      - alert: ItemfoldCacheBehind
        expr: sum by (namespace, job, instance) (itemfold_cache_lag_records) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cache at {{ $labels.instance }} is behind the operator."
          runbook: docs/runbook.md#itemfoldcachebehind
      # A cache's archive is more than a minute behind for 2 minutes.
      - alert: ItemfoldArchiveBehind
        expr: itemfold_cache_archive_lag_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The cache at {{ $labels.instance }} has events that its archive lacks."
          runbook: docs/runbook.md#itemfoldarchivebehind
      # Records left the topics before any cache had read them.
      - alert: ItemfoldArchiveGap
        expr: itemfold_cache_archive_gaps > 0
        labels: {severity: warning}
        annotations:
          summary: "Records left the topics before the cache at {{ $labels.instance }} had read them."
          runbook: docs/runbook.md#itemfoldarchivegap
      # The export has lag, and has committed nothing for 30 minutes.
      - alert: ItemfoldExportBehind
        expr: itemfold_export_lag_records > 0 and increase(itemfold_export_commit_duration_seconds_count[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The export at {{ $labels.instance }} commits nothing."
          runbook: docs/runbook.md#itemfoldexportbehind
      # Turns have been waiting for the OTLP receiver for 30 minutes.
      - alert: ItemfoldTracesUnsent
        expr: itemfold_export_unsent_turns > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The receiver does not take the traces of {{ $labels.instance }}."
          runbook: docs/runbook.md#itemfoldtracesunsent
