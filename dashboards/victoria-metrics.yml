# For -relabelConfig: gives series that arrive over OTLP the `job` and `instance` that Prometheus would give them.
# It goes with -opentelemetry.usePrometheusNaming.
- if: '{job="", service_name!=""}'
  source_labels: [service_name]
  target_label: job
- if: '{instance="", service_instance_id!=""}'
  source_labels: [service_instance_id]
  target_label: instance
