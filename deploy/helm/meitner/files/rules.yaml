groups:
  - name: meitner
    rules:
      - alert: MeitnerHasNoLeader
        expr: max(meitner_leader) == 0 or absent(meitner_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica provisions, or none is scraped.
          description: No instance starts and no trigger fires. Check Meitner's pods and their logs.
      - alert: MeitnerDiskFull
        expr: max(meitner_disk_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A disk that Meitner writes to is full.
          description: Loaded functions answer, but uploads, builds and cold starts fail. Free some space.
      - alert: MeitnerTenantsFailed
        expr: max(meitner_tenants{phase="Failed"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} tenants cannot be onboarded."
          description: "`meitner tenant list` names them, and `meitner tenant status NAME` gives the cause."
      - alert: MeitnerTenantsStuck
        expr: max(meitner_silent_tenants) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The executor of {{ $value }} tenants does not answer.
          description: Their functions may not start. Check whether the server is short of CPU, and read its log.
      - alert: MeitnerWatchesFail
        expr: sum(increase(meitner_watch_retries_total[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Meitner cannot watch the resource API.
          description: Functions keep answering, but changes do not take effect. The server's log has the error.
      - alert: MeitnerCallsQueue
        expr: sum(min_over_time(meitner_queue_depth[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep waiting for instances.
          description: "`meitner top` shows whose. Raise the function's concurrency or the tenant's limits."
      - alert: MeitnerFunctionFails
        expr: |
          sum by (function_namespace, function_name) (rate(fission_function_errors_total{code=~"5.."}[5m]))
            / sum by (function_namespace, function_name) (rate(fission_function_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls of {{ $labels.function_name }} fail."
          description: Run `meitner fn describe -n {{ $labels.function_namespace }} --name {{ $labels.function_name }}`.
      - alert: MeitnerDescriptorsRunOut
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) meitner_leader
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors."
          description: It will soon refuse connections. Add replicas, or raise the limit.
