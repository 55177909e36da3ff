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

  - name: traffic that shifts to a costlier model is no regression, with or without a work field
    input_series:
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp", model="small"}', values: 0+9x90 811+1x40}
      - {series: 'gpu_span_work_total{job="j", instance="a", span_name="batch", model="small"}', values: 0+900x90 81100+100x40}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp", model="large"}', values: 0+4x90 396+36x40}
      - {series: 'gpu_span_work_total{job="j", instance="a", span_name="batch", model="large"}', values: 0+100x90 9900+900x40}
      - {series: 'gpu_span_time_seconds_total{job="k", instance="b", span_name="mlp", model="small"}', values: 0+9x90 811+1x40}
      - {series: 'gpu_span_calls_total{job="k", instance="b", span_name="mlp", model="small"}', values: 0+900x90 81100+100x40}
      - {series: 'gpu_span_time_seconds_total{job="k", instance="b", span_name="mlp", model="large"}', values: 0+4x90 396+36x40}
      - {series: 'gpu_span_calls_total{job="k", instance="b", span_name="mlp", model="large"}', values: 0+100x90 9900+900x40}
    alert_rule_test:
      - {alertname: GpuSpanRegression, eval_time: 120m}

  - name: a slower model is a regression while traffic leaves it, and so is a deployment that changes an unknown label
    input_series:
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp", model="small"}', values: 0+1x90 99+9x40}
      - {series: 'gpu_span_work_total{job="j", instance="a", span_name="batch", model="small"}', values: 0+100x90 9900+900x40}
      - {series: 'gpu_span_time_seconds_total{job="j", instance="a", span_name="mlp", model="large"}', values: 0+36x90 3248+8x40}
      - {series: 'gpu_span_work_total{job="j", instance="a", span_name="batch", model="large"}', values: 0+900x90 81100+100x40}
      - {series: 'gpu_span_time_seconds_total{job="k", instance="b", span_name="mlp", release="1"}', values: 0+20x90}
      - {series: 'gpu_span_calls_total{job="k", instance="b", span_name="mlp", release="1"}', values: 0+100x90}
      - {series: 'gpu_span_time_seconds_total{job="k", instance="c", span_name="mlp", release="2"}', values: _x90 0+30x40}
      - {series: 'gpu_span_calls_total{job="k", instance="c", span_name="mlp", release="2"}', values: _x90 0+100x40}
    alert_rule_test:
      - alertname: GpuSpanRegression
        eval_time: 120m
        exp_alerts:
          - exp_labels: {job: j, span_name: mlp, severity: warning}
            exp_annotations: {summary: mlp in j takes 1.31 times its earlier GPU time}
          - exp_labels: {job: k, span_name: mlp, severity: warning}
            exp_annotations: {summary: mlp in k takes 1.50 times its earlier GPU time}

  - name: the manual's query shares each model's GPU seconds among tenants by their tokens
    input_series:
      - {series: 'gpu_span_time_seconds_total{span_name="forward", model="chat"}', values: 0+8x70}
      - {series: 'gpu_span_time_seconds_total{span_name="forward", model="code"}', values: 0+16x70}
      - {series: 'gpu_span_work_total{span_name="share", model="chat", tenant="ann"}', values: 0+30x70}
      - {series: 'gpu_span_work_total{span_name="share", model="chat", tenant="bob"}', values: 0+10x70}
      - {series: 'gpu_span_work_total{span_name="share", model="code", tenant="bob"}', values: 0+40x70}
    promql_expr_test:
      - expr: |
          round(sum by (tenant) (
            sum by (model, tenant) (increase(gpu_span_work_total[1h]))
            * on (model) group_left ()
            (sum by (model) (increase(gpu_span_time_seconds_total[1h])) / sum by (model) (increase(gpu_span_work_total[1h])))
          ))
        eval_time: 65m
        exp_samples: [{labels: '{tenant="ann"}', value: 360}, {labels: '{tenant="bob"}', value: 1080}]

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

  - name: only a stalled GPU is critical, and a blocked step or a stall between scrapes is a warning
    input_series:
      - {series: 'gpu_layer_problems{job="j", instance="hung", kind="gpu_stalled"}', values: 0x2 1x22}
      - {series: 'gpu_layer_incidents_total{job="j", instance="hung", kind="stall"}', values: 0x2 1x22}
      - {series: 'gpu_layer_problems{job="j", instance="waits", kind="step_blocked"}', values: 0x2 1x22}
      - {series: 'gpu_layer_pending_age_seconds{job="j", instance="waits"}', values: 0x2 40+60x22}
      - {series: 'gpu_layer_incidents_total{job="j", instance="waits", kind="stall"}', values: 0x2 1x22}
      - {series: 'gpu_layer_problems{job="j", instance="brief", kind="gpu_stalled"}', values: 0x25}
      - {series: 'gpu_layer_incidents_total{job="j", instance="brief", kind="stall"}', values: 0x2 1x22}
    alert_rule_test:
      - {alertname: GpuStall, eval_time: 2m}
      - alertname: GpuStall
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: hung, severity: critical}
            exp_annotations: {summary: 'GPU work on hung has stalled: its log names the spans in flight'}
      - alertname: GpuStepBlocked
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: waits, severity: warning}
            exp_annotations: {summary: 'A step on waits makes no progress: its log names the open spans'}
      - alertname: GpuBriefStall
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: j, instance: brief, severity: warning}
            exp_annotations: {summary: 'brief stalled and recovered: its log names the spans that were in flight'}
      - {alertname: GpuBriefStall, eval_time: 20m}
      - {alertname: GpuLayerProblem, eval_time: 20m}

  - name: each other problem fires once it has lasted, and a late bind does not
    input_series:
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="wrong_stream"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="shared_stream"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="unbound"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="no_context"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="no_driver"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="label_limit"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="path_limit"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="sink_failed"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="worker_stuck"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="a", kind="worker_failed"}', values: 1x10}
      - {series: 'gpu_layer_problems{job="j", instance="starting", kind="unbound"}', values: 1x2 0x8}
    alert_rule_test:
      - {alertname: GpuLayerProblem, eval_time: 2m}
      - alertname: GpuLayerProblem
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: j, instance: a, kind: wrong_stream, severity: warning}
            exp_annotations: {summary: 'a has the problem wrong_stream: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: shared_stream, severity: warning}
            exp_annotations: {summary: 'a has the problem shared_stream: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: unbound, severity: warning}
            exp_annotations: {summary: 'a has the problem unbound: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: no_context, severity: warning}
            exp_annotations: {summary: 'a has the problem no_context: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: no_driver, severity: warning}
            exp_annotations: {summary: 'a has the problem no_driver: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: label_limit, severity: warning}
            exp_annotations: {summary: 'a has the problem label_limit: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: path_limit, severity: warning}
            exp_annotations: {summary: 'a has the problem path_limit: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: sink_failed, severity: warning}
            exp_annotations: {summary: 'a has the problem sink_failed: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: worker_stuck, severity: warning}
            exp_annotations: {summary: 'a has the problem worker_stuck: `tracing-cuda top` says what to do'}
          - exp_labels: {job: j, instance: a, kind: worker_failed, severity: warning}
            exp_annotations: {summary: 'a has the problem worker_failed: `tracing-cuda top` says what to do'}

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

  - name: memory that will run out fires, and a model's load, slow growth or a pool's reserve does not
    input_series:
      - {series: 'gpu_memory_bytes{job="j", instance="leaks", hw_id="g", state="free"}', values: 8000-100x40}
      - {series: 'gpu_memory_bytes{job="j", instance="loads", hw_id="g", state="free"}', values: 8000x14 500x25}
      - {series: 'gpu_memory_bytes{job="j", instance="slow", hw_id="g", state="free"}', values: 8000-10x40}
      - {series: 'gpu_memory_bytes{job="j", instance="reserves", hw_id="g", state="free"}', values: 8000-100x40}
      - {series: 'gpu_memory_bytes{job="j", instance="reserves", hw_id="g", state="pool_unused"}', values: 0+100x40}
    alert_rule_test:
      - alertname: GpuMemoryRunningOut
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: j, instance: leaks, hw_id: g, severity: warning}
            exp_annotations: {summary: 'leaks (g) runs out of GPU memory within an hour: `tracing-cuda memory` says what grows'}
