# promtool test rules rules.test.yml
rule_files: [rules.yml]
tests:
  - name: a span that takes longer for the same work is a regression, unless it is tiny
    input_series:
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp"}', values: 0+20x90 1830+30x40}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="attention"}', values: 0+10x131}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="tiny"}', values: 0+0.1x90 10+1x40}
      - {series: 'gpu_span_work_total{job="j", instance="a", span_name="batch"}', values: 0+1000x131}
    alert_rule_test:
      - {alertname: GpuSpanRegression, eval_time: 100m}
      - alertname: GpuSpanRegression
        eval_time: 120m
        exp_alerts:
          - exp_labels: {job: j, span_name: mlp, severity: warning}
            exp_annotations: {summary: mlp in j takes 1.50 times its earlier GPU time}

  - name: larger batches are no regression, and nor is a restart
    input_series:
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp"}', values: 0+20x90 0+40x40}
      - {series: 'gpu_span_calls_total{job="j", instance="a", span_name="mlp"}', values: 0+50x90 0+50x40}
      - {series: 'gpu_span_work_total{job="j", instance="a", span_name="batch"}', values: 0+1000x90 0+2000x40}
    alert_rule_test:
      - {alertname: GpuSpanRegression, eval_time: 120m}

  - name: without a work field, time is per call and adds up across processes
    input_series:
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp"}', values: 0+15x10}
      - {series: 'gpu_span_calls_total{job="j", instance="a", span_name="mlp"}', values: 0+60x10}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="b", span_name="mlp"}', values: 0+45x10}
      - {series: 'gpu_span_calls_total{job="j", instance="b", span_name="mlp"}', values: 0+60x10}
      - {series: 'gpu_span_calls_total{job="j", instance="never_timed", span_name="mlp"}', values: 0+60x10}
    promql_expr_test:
      - expr: job_span:gpu_time_per_unit:rate5m
        eval_time: 10m
        exp_samples: [{labels: 'job_span:gpu_time_per_unit:rate5m{job="j", span_name="mlp"}', value: 0.5}]

  - name: a slow device is a straggler, and a busy one is not
    input_series:
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", hw_id="GPU-0", span_name="mlp"}', values: 0+20x30}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", hw_id="GPU-1", span_name="mlp"}', values: 0+30x30}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="b", hw_id="GPU-2", span_name="mlp"}', values: 0+40x30}
      - {series: 'gpu_span_calls_total{job="j", instance="a", hw_id="GPU-0", span_name="mlp"}', values: 0+100x30}
      - {series: 'gpu_span_calls_total{job="j", instance="a", hw_id="GPU-1", span_name="mlp"}', values: 0+100x30}
      - {series: 'gpu_span_calls_total{job="j", instance="b", hw_id="GPU-2", span_name="mlp"}', values: 0+200x30}
    alert_rule_test:
      - {alertname: GpuStraggler, eval_time: 10m}
      - alertname: GpuStraggler
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, instance: a, hw_id: GPU-1, span_name: mlp, severity: warning}
            exp_annotations: {summary: mlp on a (GPU-1) takes 1.50 times the median GPU time}

  - name: a stall fires while it lasts, and briefly if it fell between scrapes
    input_series:
      - {series: 'gpu_layer_pending_age_seconds{job="j", instance="hung"}', values: 0x4 40+60x20}
      - {series: 'gpu_layer_pending_age_seconds{job="j", instance="brief"}', values: 0.01x25}
      - {series: 'gpu_layer_incidents_total{job="j", instance="brief", kind="stall"}', values: 0x2 1x22}
    alert_rule_test:
      - {alertname: GpuStall, eval_time: 2m}
      - alertname: GpuStall
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: j, instance: brief, severity: critical}
            exp_annotations: {summary: 'GPU work on brief has stalled: its log names the spans in flight'}
      - alertname: GpuStall
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: hung, severity: critical}
            exp_annotations: {summary: 'GPU work on hung has stalled: its log names the spans in flight'}

  - name: a fault fires until the restart, even if it came before the first scrape
    input_series:
      - {series: 'gpu_layer_incidents_total{job="j", instance="a", kind="fault"}', values: 1x20 0x20}
      - {series: 'gpu_layer_incidents_total{job="j", instance="b", kind="stall"}', values: 1x40}
    alert_rule_test:
      - alertname: GpuFault
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: critical}
            exp_annotations: {summary: 'A kernel has crashed on a: its log names the suspects'}
      - {alertname: GpuFault, eval_time: 30m}

  - name: lost samples fire, and sampling does not
    input_series:
      - {series: 'gpu_span_calls_total{job="j", instance="a", span_name="mlp"}', values: 0+1000x30}
      - {series: 'gpu_layer_untimed_total{job="j", instance="a", reason="sampled_out"}', values: 0+700x30}
      - {series: 'gpu_layer_untimed_total{job="j", instance="a", reason="unbound"}', values: 0+5000x30}
      - {series: 'gpu_layer_untimed_total{job="j", instance="a", reason="queue_full"}', values: 0+10x30}
      - {series: 'gpu_layer_untimed_total{job="j", instance="a", reason="backlog"}', values: 0+200x30}
    alert_rule_test:
      - alertname: GpuSamplesMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, instance: a, reason: backlog, severity: warning}
            exp_annotations: {summary: '20% of the spans on a get no GPU time: backlog'}

  - name: a job that goes silent fires, and a replaced process does not
    input_series:
      - {series: 'gpu_layer_pending{job="silent", instance="a"}', values: 0x10}
      - {series: 'gpu_layer_pending{job="deployed", instance="old"}', values: 0x10}
      - {series: 'gpu_layer_pending{job="deployed", instance="new"}', values: _x11 0x20}
    alert_rule_test:
      - {alertname: GpuMetricsMissing, eval_time: 12m}
      - alertname: GpuMetricsMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: silent, severity: warning}
            exp_annotations: {summary: silent has stopped reporting GPU metrics}
