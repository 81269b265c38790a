# For `promtool test rules`. Each case has a series that must fire beside one that must not.
rule_files: [rules.yaml]
evaluation_interval: 1m
group_eval_order: [itemfold.recording, itemfold.alerts]
tests:
  - name: recorded series sum over instances
    interval: 1m
    input_series:
      - {series: 'itemfold_records_total{job="j",instance="a",verdict="echo"}', values: 0+60x10}
      - {series: 'itemfold_records_total{job="j",instance="b",verdict="echo"}', values: 0+120x10}
      - {series: 'itemfold_echoes_total{job="j",instance="a",reason="identical"}', values: 0+180x10}
      - {series: 'itemfold_items_total{job="j",instance="b"}', values: 0+60x10}
      - {series: 'itemfold_suppressed_bytes_total{job="j",instance="a"}', values: 0+600x10}
      - {series: 'itemfold_end_to_end_latency_seconds_bucket{job="j",instance="a",le="1.0"}', values: 0+60x10}
      - {series: 'itemfold_end_to_end_latency_seconds_bucket{job="j",instance="a",le="+Inf"}', values: 0+60x10}
      - {series: 'itemfold_lag_records{job="j",instance="a",partition="0"}', values: 7x10}
      - {series: 'itemfold_waiting_calls{job="j",instance="a",partition="0"}', values: 2x10}
      - {series: 'itemfold_waiting_calls{job="j",instance="b",partition="1"}', values: 3x10}
    promql_expr_test:
      - expr: '{__name__=~"job.*:itemfold_.*"}'
        eval_time: 10m
        exp_samples:
          - {labels: 'job_verdict:itemfold_records:rate5m{job="j",verdict="echo"}', value: 3}
          - {labels: 'job:itemfold_echoes_per_copy:ratio_rate5m{job="j"}', value: 0.75}
          - {labels: 'job:itemfold_suppressed_bytes:rate5m{job="j"}', value: 10}
          - {labels: 'job:itemfold_end_to_end_latency_seconds:p99_5m{job="j"}', value: 0.99}
          - {labels: 'job_partition:itemfold_lag_records:max{job="j",partition="0"}', value: 7}
          - {labels: 'job:itemfold_waiting_calls:sum{job="j"}', value: 5}

  - name: down, but not a restart or another service
    interval: 1m
    input_series:
      - {series: 'up{job="itemfold-operator",instance="a"}', values: 1 0x10}
      - {series: 'up{job="itemfold-operator",instance="restarted"}', values: 1x7 0x3}
      - {series: 'up{job="other",instance="b"}', values: 0x10}
    alert_rule_test:
      - alertname: ItemfoldDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: itemfold-operator, instance: a}
            exp_annotations:
              summary: a of itemfold-operator does not answer.
              runbook: docs/runbook.md#itemfolddown

  - name: stalled, but not idle, busy or restoring
    interval: 1m
    input_series:
      - {series: 'itemfold_lag_records{partition="0"}', values: 3x12}
      - {series: 'itemfold_lag_records{partition="idle"}', values: 0x12}
      - {series: 'itemfold_lag_records{partition="busy"}', values: 5 9 4 8 8 2 7 9 3 6 7 2 8}
      - {series: 'itemfold_lag_records{partition="restoring"}', values: 1+50x12}
      - {series: 'itemfold_restoring{partition="0"}', values: 0x12}
      - {series: 'itemfold_restoring{partition="restoring"}', values: 1x12}
    alert_rule_test:
      - alertname: ItemfoldStalled
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, partition: "0"}
            exp_annotations:
              summary: Partition 0 has input waiting, and its lag never falls.
              runbook: docs/runbook.md#itemfoldstalled

  - name: lag growing across a change of owner, but not a backlog that shrinks or a small one
    interval: 1m
    input_series:
      - {series: 'itemfold_lag_records{instance="a",partition="0"}', values: 20000+1000x10 stale}
      - {series: 'itemfold_lag_records{instance="b",partition="0"}', values: _x11 31000+1000x10}
      - {series: 'itemfold_lag_records{instance="a",partition="shrinking"}', values: 900000-1000x20}
      - {series: 'itemfold_lag_records{instance="a",partition="small"}', values: 0+10x20}
    alert_rule_test:
      - alertname: ItemfoldLagGrowing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, partition: "0"}
            exp_annotations:
              summary: Partition 0 is falling further behind.
              runbook: docs/runbook.md#itemfoldlaggrowing

  - name: a restore that is stuck, but not one that is long or over
    interval: 1m
    input_series:
      - {series: 'itemfold_restoring{partition="0"}', values: 1x20}
      - {series: 'itemfold_restore_remaining_records{partition="0"}', values: 900 800 700x18}
      - {series: 'itemfold_restoring{partition="long"}', values: 1x20}
      - {series: 'itemfold_restore_remaining_records{partition="long"}', values: 900-10x20}
      - {series: 'itemfold_restoring{partition="over"}', values: 0x20}
      - {series: 'itemfold_restore_remaining_records{partition="over"}', values: 0x20}
    alert_rule_test:
      - alertname: ItemfoldRestoreStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, partition: "0"}
            exp_annotations:
              summary: The restore of partition 0 makes no progress.
              runbook: docs/runbook.md#itemfoldrestorestuck

  - name: a fencing loop, but not one zombie that held many partitions
    interval: 1m
    input_series:
      - {series: 'itemfold_fencings_total{job="loop"}', values: 0+2x15}
      - {series: 'itemfold_fencings_total{job="zombie"}', values: 0x12 24x3}
    alert_rule_test:
      - alertname: ItemfoldFencingLoop
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: loop}
            exp_annotations:
              summary: Instances keep taking partitions from each other.
              runbook: docs/runbook.md#itemfoldfencingloop

  - name: the first dead letter, incomplete timeline or misplaced session, but not old ones
    interval: 1m
    input_series:
      - {series: 'itemfold_dead_letters_total{reason="invalid_json"}', values: 0x3 1x30}
      - {series: 'itemfold_dead_letters_total{reason="too_deep"}', values: 9x33}
      - {series: 'itemfold_incomplete_timelines_total{reason="unknown_cut"}', values: 0x3 1x30}
      - {series: 'itemfold_incomplete_timelines_total{reason="dead_letter"}', values: 9x33}
      - {series: 'itemfold_misplaced_sessions_total{job="new"}', values: 0x3 1x30}
      - {series: 'itemfold_misplaced_sessions_total{job="old"}', values: 9x33}
    alert_rule_test:
      - alertname: ItemfoldDeadLetters
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, reason: invalid_json}
            exp_annotations:
              summary: Records were rejected as invalid_json.
              runbook: docs/runbook.md#itemfolddeadletters
      - {alertname: ItemfoldDeadLetters, eval_time: 30m, exp_alerts: []}
      - alertname: ItemfoldIncompleteHistories
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, reason: unknown_cut}
            exp_annotations:
              summary: "Timelines were marked incomplete: unknown_cut."
              runbook: docs/runbook.md#itemfoldincompletehistories
      - alertname: ItemfoldMisplacedSessions
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: new}
            exp_annotations:
              summary: A publisher uses another partitioner, which can split sessions.
              runbook: docs/runbook.md#itemfoldmisplacedsessions

  - name: waiting calls that leak, but not a step up in traffic
    interval: 1m
    input_series:
      - {series: 'itemfold_waiting_calls{job="leak"}', values: 0+1x300}
      - {series: 'itemfold_waiting_calls{job="busier"}', values: 5x200 500x100}
    alert_rule_test:
      - alertname: ItemfoldWaitingCallsLeaking
        eval_time: 5h
        exp_alerts:
          - exp_labels: {severity: warning, job: leak}
            exp_annotations:
              summary: More and more tool calls wait for an answer.
              runbook: docs/runbook.md#itemfoldwaitingcallsleaking

  - name: a cache that stays behind, but not one that catches up
    interval: 1m
    input_series:
      - {series: 'itemfold_cache_lag_records{instance="a",topic="items"}', values: 600x20}
      - {series: 'itemfold_cache_lag_records{instance="a",topic="identities"}', values: 600x20}
      - {series: 'itemfold_cache_lag_records{instance="b",topic="items"}', values: 90000x10 0x10}
    alert_rule_test:
      - alertname: ItemfoldCacheBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The cache at a is behind the operator.
              runbook: docs/runbook.md#itemfoldcachebehind

  - name: an archive that stays behind or has a gap, but not one that is written in time
    interval: 1m
    input_series:
      - {series: 'itemfold_cache_archive_lag_seconds{instance="a"}', values: 10+60x10}
      - {series: 'itemfold_cache_archive_lag_seconds{instance="b"}', values: 14 3 70 9 12x7}
      - {series: 'itemfold_cache_archive_gaps{instance="a"}', values: 0x10}
      - {series: 'itemfold_cache_archive_gaps{instance="b"}', values: 0 2x9}
    alert_rule_test:
      - alertname: ItemfoldArchiveBehind
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The cache at a has events that its archive lacks.
              runbook: docs/runbook.md#itemfoldarchivebehind
      - alertname: ItemfoldArchiveGap
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: Records left the topics before the cache at b had read them.
              runbook: docs/runbook.md#itemfoldarchivegap

  - name: a rule that failed, but no other dead letter
    interval: 1m
    input_series:
      - {series: 'itemfold_dead_letters_total{job="bug", reason="rule_failed"}', values: 0x3 1x30}
      - {series: 'itemfold_dead_letters_total{job="input", reason="invalid_json"}', values: 0x3 1x30}
    alert_rule_test:
      - alertname: ItemfoldRuleFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: bug}
            exp_annotations:
              summary: A record made a rule fail, and its session is incomplete.
              runbook: docs/runbook.md#itemfoldrulefailed

  - name: an export that is stuck, but not one that is busy or idle
    interval: 1m
    input_series:
      - {series: 'itemfold_export_lag_records{instance="stuck"}', values: 5x40}
      - {series: 'itemfold_export_commit_duration_seconds_count{instance="stuck"}', values: 1x40}
      - {series: 'itemfold_export_lag_records{instance="busy"}', values: 5x40}
      - {series: 'itemfold_export_commit_duration_seconds_count{instance="busy"}', values: 1+1x40}
      - {series: 'itemfold_export_lag_records{instance="idle"}', values: 0x40}
      - {series: 'itemfold_export_commit_duration_seconds_count{instance="idle"}', values: 1x40}
    alert_rule_test:
      - alertname: ItemfoldExportBehind
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck}
            exp_annotations:
              summary: The export at stuck commits nothing.
              runbook: docs/runbook.md#itemfoldexportbehind

  - name: a receiver that stays away, but not one that comes back
    interval: 1m
    input_series:
      - {series: 'itemfold_export_unsent_turns{instance="away"}', values: 1+1x40}
      - {series: 'itemfold_export_unsent_turns{instance="back"}', values: 5x20 0x20}
    alert_rule_test:
      - alertname: ItemfoldTracesUnsent
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: away}
            exp_annotations:
              summary: The receiver does not take the traces of away.
              runbook: docs/runbook.md#itemfoldtracesunsent
