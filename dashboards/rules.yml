# Prometheus rules for tracing-cuda. A `job` is one service, and an `instance` one of its processes.
groups:
  - name: tracing-cuda
    rules:
      # Seconds of a span's own stream time in each second.
      - record: instance_span:gpu_time:rate5m
        expr: sum by (job, instance, hw_id, span_name) (rate(gpu_span_time_seconds_total[5m])) > 0

      # What that time bought: the device's work (Builder::work_field) or, if none is counted, calls of the span.
      - record: instance_span:gpu_units:rate5m
        expr: |
          (
            instance_span:gpu_time:rate5m * 0
            + on (job, instance, hw_id) group_left ()
            (sum by (job, instance, hw_id) (rate(gpu_span_work_total[5m])) > 0)
          )
          or (
            sum by (job, instance, hw_id, span_name) (rate(gpu_span_calls_total[5m])) > 0
            and instance_span:gpu_time:rate5m
          )

      - record: instance_span:gpu_time_per_unit:rate5m
        expr: instance_span:gpu_time:rate5m / instance_span:gpu_units:rate5m

      - record: job_span:gpu_time_per_unit:rate5m
        expr: |
          sum by (job, span_name) (instance_span:gpu_time:rate5m)
          / sum by (job, span_name) (instance_span:gpu_units:rate5m)

      # Small spans are noisy and not worth waking anyone for, so the alerts want a share of 5%.
      - record: job_span:gpu_time:share5m
        expr: |
          sum by (job, span_name) (instance_span:gpu_time:rate5m)
          / on (job) group_left () sum by (job) (instance_span:gpu_time:rate5m)

      - alert: GpuSpanRegression
        expr: |
          job_span:gpu_time_per_unit:rate5m / avg_over_time(job_span:gpu_time_per_unit:rate5m[6h] offset 1h) > 1.2
          and job_span:gpu_time:share5m > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.span_name }} in {{ $labels.job }} takes {{ $value | printf "%.2f" }} times its earlier GPU time'

      # Of two devices, the median is halfway: the slower must then take 1.5 times as long as the other.
      - alert: GpuStraggler
        expr: |
          instance_span:gpu_time_per_unit:rate5m
          / on (job, span_name) group_left () quantile by (job, span_name) (0.5, instance_span:gpu_time_per_unit:rate5m)
          > 1.2
          and on (job, span_name) job_span:gpu_time:share5m > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.span_name }} on {{ $labels.instance }} ({{ $labels.hw_id }}) takes {{ $value | printf "%.2f" }} times the median GPU time'

      # The age lasts as long as the stall does. The counter shows one that ended between two scrapes.
      - alert: GpuStall
        expr: |
          max by (job, instance) (gpu_layer_pending_age_seconds) > 60
          or sum by (job, instance) (increase(gpu_layer_incidents_total{kind="stall"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: 'GPU work on {{ $labels.instance }} has stalled: its log names the spans in flight'

      # A fault lasts until the process restarts, which also resets the counter.
      - alert: GpuFault
        expr: sum by (job, instance) (max_over_time(gpu_layer_incidents_total{kind="fault"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: 'A kernel has crashed on {{ $labels.instance }}: its log names the suspects'

      # The reasons left out are the layer working as it should.
      - alert: GpuSamplesMissing
        expr: |
          sum by (job, instance, reason) (
            rate(gpu_layer_untimed_total{reason!~"sampled_out|unbound|capturing"}[5m])
          )
          / on (job, instance) group_left () sum by (job, instance) (rate(gpu_span_calls_total[5m]))
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the spans on {{ $labels.instance }} get no GPU time: {{ $labels.reason }}'

      # For a whole job, since its processes come and go.
      - alert: GpuMetricsMissing
        expr: |
          group by (job) (present_over_time(gpu_layer_pending[1d]))
          unless group by (job) (present_over_time(gpu_layer_pending[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.job }} has stopped reporting GPU metrics'
