# Alert rules for Prometheus. docs/monitoring.md says what to do about each.
groups:
  - name: text-gen
    rules:
      - alert: TextGenDown
        # A target is known by its job's name, or by the series that it has exported.
        expr: >-
          up{job=~".*text-gen.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(tgi_shard_groups[60m]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The launcher's last lines say why it exited. If it runs, check the scraper's API key.

      - alert: TextGenSlowStart
        # The cache gets its size when the model has loaded.
        expr: tgi_batch_max_total_tokens == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not finished starting"
          description: The reply of /health names the stage that it is in.

      - alert: TextGenNoShards
        expr: tgi_shard_groups == 0 and tgi_batch_max_total_tokens > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost all its shards"
          description: Requests wait until the shards have restarted. The log says why they failed.

      - alert: TextGenShardsRestarting
        expr: increase(tgi_shard_restarts[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The shards of {{ $labels.instance }} restart again and again"
          description: The log names the cause of each restart, such as a lack of memory.

      - alert: TextGenRequestsFailing
        expr: >-
          sum without (err) (rate(tgi_request_failure{err="generation"}[5m]))
          / rate(tgi_request_count[5m]) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail in the shards"
          description: The log has each error with its request id. Requests that are not valid do not count here.

      - alert: TextGenOverloaded
        expr: >-
          sum without (err) (rate(tgi_request_failure{err="overloaded"}[5m]))
          / rate(tgi_request_count[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} of its requests with 429"
          description: Add replicas, or raise --max-concurrent-requests if answers are still fast enough.

      - alert: TextGenSlowFirstToken
        expr: histogram_quantile(0.95, rate(tgi_request_time_to_first_token_duration_bucket[10m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits {{ $value | humanizeDuration }} or more for {{ $labels.instance }}"
          description: If the time goes by in the queue, add replicas. Otherwise the prompts are long for this device.

      - alert: TextGenCacheTooSmall
        expr: rate(tgi_request_preemptions[5m]) / rate(tgi_request_count[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} lose their KV cache and are computed again"
          description: Raise --max-batch-total-tokens, use --kv-cache-dtype int8, or lower --max-batch-size.
