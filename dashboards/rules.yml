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

      # The next four rules keep the labels that come from span fields, such as `model`. A rule cannot list those, so
      # it drops the labels that tell processes apart instead. Add any others that your scrape configuration sets.
      - record: job_labels:gpu_time:rate5m
        expr: |
          sum without (instance, hw_id, service_instance_id, host_name, pod, node) (
            rate(gpu_span_time_seconds_total[5m])
          ) > 0

      # The work that was counted under the same labels or, if there is none, calls of the span.
      - record: job_labels:gpu_units:rate5m
        expr: |
          (
            job_labels:gpu_time:rate5m * 0
            + ignoring (span_name) group_left () (
              sum without (span_name, instance, hw_id, service_instance_id, host_name, pod, node) (
                rate(gpu_span_work_total[5m])
              ) > 0
            )
          )
          or sum without (instance, hw_id, service_instance_id, host_name, pod, node) (
            rate(gpu_span_calls_total[5m]) and rate(gpu_span_time_seconds_total[5m]) > 0
          ) > 0

      - record: job_labels:gpu_time_per_unit:rate5m
        expr: job_labels:gpu_time:rate5m / job_labels:gpu_units:rate5m

      # The time that today's traffic would have taken at each model's earlier cost.
      - record: job_labels:expected_gpu_time:rate5m
        expr: job_labels:gpu_units:rate5m * avg_over_time(job_labels:gpu_time_per_unit:rate5m[6h] offset 1h)

      # If none of a span's sets of labels has a past, as when a label has just been added, its overall cost is compared.
      - alert: GpuSpanRegression
        expr: |
          (
            sum by (job, span_name) (job_labels:gpu_time:rate5m and job_labels:expected_gpu_time:rate5m)
            / sum by (job, span_name) (job_labels:expected_gpu_time:rate5m)
            or job_span:gpu_time_per_unit:rate5m / avg_over_time(job_span:gpu_time_per_unit:rate5m[6h] offset 1h)
          ) > 1.2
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

      - alert: GpuStall
        expr: max by (job, instance) (gpu_layer_problems{kind="gpu_stalled"}) > 0
        labels: {severity: critical}
        annotations:
          summary: 'GPU work on {{ $labels.instance }} has stalled: its log names the spans in flight'

      # The thread may only be waiting for a queue or a lock, so this wakes nobody.
      - alert: GpuStepBlocked
        expr: max by (job, instance) (gpu_layer_problems{kind="step_blocked"}) > 0
        labels: {severity: warning}
        annotations:
          summary: 'A step on {{ $labels.instance }} makes no progress: its log names the open spans'

      # The counter shows a stall that began and ended between two scrapes.
      - alert: GpuBriefStall
        expr: |
          sum by (job, instance) (increase(gpu_layer_incidents_total{kind="stall"}[5m])) > 0
          unless max by (job, instance) (max_over_time(gpu_layer_problems{kind=~"gpu_stalled|step_blocked"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} stalled and recovered: its log names the spans that were in flight'

      # Every other kind means that numbers are missing, merged or out of date.
      - alert: GpuLayerProblem
        expr: max by (job, instance, kind) (gpu_layer_problems{kind!~"gpu_stalled|step_blocked"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has the problem {{ $labels.kind }}: `tracing-cuda top` says what to do'

      # A fault lasts until the process restarts, which also resets the counter.
      - alert: GpuFault
        expr: sum by (job, instance) (max_over_time(gpu_layer_incidents_total{kind="fault"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: 'A kernel has crashed on {{ $labels.instance }}: its log names the suspects'

      # What the pool can still hand out.
      - record: instance_device:gpu_memory_available:bytes
        expr: sum by (job, instance, hw_id) (gpu_memory_bytes{state=~"free|pool_unused"})

      # The second condition leaves out a drop that is over, such as loading a model.
      - alert: GpuMemoryRunningOut
        expr: |
          predict_linear(instance_device:gpu_memory_available:bytes[30m:1m], 3600) < 0
          and max_over_time(instance_device:gpu_memory_available:bytes[5m:1m])
            < max_over_time(instance_device:gpu_memory_available:bytes[5m:1m] offset 5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} ({{ $labels.hw_id }}) runs out of GPU memory within an hour: `tracing-cuda memory` says what grows'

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
