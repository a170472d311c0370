# Prometheus alert rules for `recore serve --metrics`. See docs/guides/monitoring.md.
groups:
  - name: recore
    rules:
      - alert: RecoreServerDown
        expr: up == 0 and on (job, instance) last_over_time(recore_healthy[1d])
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer, or is still loading its store."}
      - alert: RecoreNotServing
        expr: recore_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} serves no rows. `recore status` says why."}
      - alert: RecorePartitionsLost
        expr: max by (job) (recore_lost_partitions) > 0
        labels: {severity: critical}
        annotations: {summary: "Some rows of {{ $labels.job }} have no copy. `recore status` names the servers to start."}
      - alert: RecoreTooFewCopies
        expr: max by (job) (recore_under_replicated_partitions) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Some rows of {{ $labels.job }} have too few copies. It may need another server."}
      - alert: RecoreRequestsFailing
        # A series begins with its first error, which `increase` alone would miss.
        expr: >
          sum by (job, instance, server) (
            increase(recore_errors_total{status=~"disk|damaged|internal|out_of_memory"}[5m]) > 0
            or recore_errors_total{status=~"disk|damaged|internal|out_of_memory"} unless recore_errors_total offset 5m
          )
        labels: {severity: critical}
        annotations: {summary: "Requests to {{ $labels.instance }} fail because of its disk, its memory or a bug."}
      - alert: RecoreDiskFilling
        expr: predict_linear(recore_disk_free_bytes[1h], 4 * 3600) <= 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The disk of {{ $labels.instance }} will be full within 4 hours."}
      - alert: RecoreCompactionFailing
        expr: recore_background_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot save or compact its files. `recore status` says why."}
      - alert: RecoreLogSyncSlow
        expr: quantile_over_time(0.5, recore_log_unsynced_seconds[5m]) > 1
        labels: {severity: warning}
        annotations: {summary: "The disk of {{ $labels.instance }} cannot keep up with its log, so changes wait."}
      - alert: RecoreFollowerBehind
        expr: recore_follower_lag_seconds > 30
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A follower of {{ $labels.instance }} serves old rows. `recore status --json` names it."}
      - alert: RecoreCheckpointOld
        expr: >
          rate(recore_keys_total{operation=~"write|update"}[1h]) > 0
          and on (job, instance, server) recore_disk_bytes
          unless on (job, instance, server) recore_checkpoint_age_seconds < 3600
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is taking changes, and has no recent checkpoint."}
      - alert: RecoreCredentialsUnusable
        expr: recore_credentials_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot load its tokens or certificates, and would not start again."}
      - alert: RecoreLoginsRefused
        expr: increase(recore_refused_logins_total[10m]) > 10
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is refusing log-ins. Its log has the clients' addresses."}
