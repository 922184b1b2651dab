# These expect a scrape job named muster.
groups:
  - name: muster
    rules:
      - alert: MusterCoordinatorDown
        expr: up{job="muster"} == 0 or absent(up{job="muster"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. Running jobs go on, unwatched, and none starts.
      - alert: MusterCannotWrite
        expr: increase(muster_store_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The coordinator cannot write its database. Its disk may be full.
      - alert: MusterNodeDown
        expr: muster_node_up == 0 unless muster_node_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker on {{ $labels.node }} is silent, and the node is not drained."
      - alert: MusterNodeUnfit
        expr: muster_node_unfit == 1 unless muster_node_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} takes no job, since its worker cannot write. `muster nodes` says why."
      - alert: MusterGpuFaulty
        expr: muster_gpus{state="faulty"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has a GPU out of use. `muster nodes -v` says why."
      - alert: MusterPairFaulty
        expr: muster_faulty_pairs > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "P2P is faulty between GPUs of {{ $labels.node }}. Jobs are planned around it."
      - alert: MusterGpuUsedOutsideQueue
        expr: muster_gpus{state="foreign"} > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "Processes from outside the queue hold GPUs on {{ $labels.node }}."
      - alert: MusterJobWaitsLong
        expr: muster_longest_wait_seconds > 24 * 3600
        labels: {severity: info}
        annotations:
          summary: A job has been queued for over a day. `muster ps` says why.
