groups:
  - name: weft
    rules:
      - record: worker:weft_time_share:ratio5m
        expr: sum without (kernel, tier, size) (rate(weft_kernel_duration_seconds_sum[5m]))

      # The same, of the time in which the engine had requests to run.
      - record: worker:weft_step_share:ratio5m
        expr: |
          clamp_max(
            worker:weft_time_share:ratio5m
            / ignoring (rank) group_left () (avg_over_time((vllm:num_requests_running > bool 0)[5m:]) > 0),
            1
          )

      - record: kernel:weft_memory_peak_share:ratio5m
        expr: |
          sum without (size) (rate(weft_kernel_moved_bytes_total[5m]))
          / (sum without (size) (rate(weft_kernel_duration_seconds_sum[5m])) > 0)
          / ignoring (kernel, tier) group_left weft_device_peak_bytes_per_second

      - record: kernel:weft_compute_peak_share:ratio5m
        expr: |
          sum without (size) (rate(weft_kernel_flops_total[5m]))
          / (sum without (size) (rate(weft_kernel_duration_seconds_sum[5m])) > 0)
          / ignoring (kernel, tier) group_left weft_device_peak_flops_per_second

      # Work per second of kernel time, which longer requests do not lower. It is left out where a launch is mostly
      # fixed cost, and where the kernel takes under 1% of the time. A dropped sample is in neither sum.
      - record: size:weft_speed:rate5m
        labels:
          unit: bytes
        expr: |
          sum without (tier) (rate(weft_kernel_moved_bytes_total{kernel=~"decode|sparse", size!="small"}[5m]))
          / (sum without (tier) (rate(weft_kernel_duration_seconds_sum{kernel=~"decode|sparse"}[5m])) > 0.01)

      - record: size:weft_speed:rate5m
        labels:
          unit: flops
        expr: |
          sum without (tier) (rate(weft_kernel_flops_total{kernel="prefill", size!="small"}[5m]))
          / (sum without (tier) (rate(weft_kernel_duration_seconds_sum{kernel="prefill"}[5m])) > 0.01)

      # A CUDA graph falls back once, at capture. So the counter gives the reason, and the launches say that it goes on.
      # The mla_ reasons are a decode's, and the sparse_ and backward_ ones name their kernel. Other decodes are mostly
      # portable anyway, so the other reasons count prefills.
      - record: reason:weft_slow_launches:rate5m
        expr: |
          sum without (kernel, tier) (rate(weft_kernel_launches_total{kernel="prefill", tier="portable"}[5m]))
          * ignoring (reason) group_right sgn(weft_fallbacks_total{reason!~"(mla|sparse|backward)_.+"})
          or
          sum without (kernel, tier) (rate(weft_kernel_launches_total{kernel="decode", tier="portable"}[5m]))
          * ignoring (reason) group_right sgn(weft_fallbacks_total{reason=~"mla_.+"})
          or
          sum without (kernel, tier) (rate(weft_kernel_launches_total{kernel="sparse", tier="portable"}[5m]))
          * ignoring (reason) group_right sgn(weft_fallbacks_total{reason=~"sparse_.+"})
          or
          sum without (kernel, tier) (rate(weft_kernel_launches_total{kernel="backward", tier="portable"}[5m]))
          * ignoring (reason) group_right sgn(weft_fallbacks_total{reason=~"backward_.+"})

      - record: reason:weft_slow_launches:rate5m
        labels:
          reason: cpu_tensors
        expr: sum without (kernel, tier) (rate(weft_kernel_launches_total{kernel="reference"}[5m]))

      # From vLLM's own metrics, so that the baseline needs no Weft. A mean of few samples is left out.
      - record: track:weft_latency_seconds:mean30m
        labels:
          latency: first_token
        expr: |
          sum by (job, model_name, track) (rate(vllm:time_to_first_token_seconds_sum{track!=""}[30m]))
          / (sum by (job, model_name, track) (rate(vllm:time_to_first_token_seconds_count[30m])) > 100 / 1800)

      - record: track:weft_latency_seconds:mean30m
        labels:
          latency: between_tokens
        expr: |
          sum by (job, model_name, track) (rate(vllm:inter_token_latency_seconds_sum{track!=""}[30m]))
          / (sum by (job, model_name, track) (rate(vllm:inter_token_latency_seconds_count[30m])) > 10000 / 1800)

      # No range: a server that has given a wrong result is in doubt until it restarts.
      - alert: WeftVerifyMismatch
        expr: sum without (outcome) (weft_verifications_total{outcome="mismatch"}) > 0
        labels:
          severity: critical
        annotations:
          summary: "Attention on {{ $labels.instance }} gave a result that differs from the reference."

      - alert: WeftLayersBypassed
        expr: max without (backend, engine, rank) (weft_layers{backend="other"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Attention layers on {{ $labels.instance }} bypass Weft: {{ $value }} in one worker."

      # The time to a first token includes the queue and varies with the prompts, so it has the wider margin.
      # The last term ends the alert when the canary is removed, which its mean outlasts.
      - alert: WeftCanarySlower
        expr: |
          track:weft_latency_seconds:mean30m{track="canary"}
          > ignoring (track) group_left () (
            1.25 * track:weft_latency_seconds:mean30m{track="baseline", latency="first_token"}
            or 1.1 * track:weft_latency_seconds:mean30m{track="baseline", latency="between_tokens"}
          )
          and on (job, model_name) vllm:inter_token_latency_seconds_count{track="canary"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The canary of {{ $labels.job }} is slower than its baseline: {{ $labels.latency }}."

      - alert: WeftSlowPath
        expr: reason:weft_slow_launches:rate5m > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Attention on {{ $labels.instance }} is taking a slow path: {{ $labels.reason }}."

      # The second term is for a server that compiled before its first scrape.
      - alert: WeftCompiledWhileServing
        expr: |
          increase(weft_compilations_total{phase="serving"}[10m]) > 0
          or weft_compilations_total{phase="serving"} > 0 unless last_over_time(weft_compilations_total[1h] offset 10m)
        labels:
          severity: warning
        annotations:
          summary: "Requests on {{ $labels.instance }} waited for a kernel to compile."

      # The yardstick is the job's slowest tenth of the last day. It outlives pods, so an upgrade is held to it too.
      - alert: WeftLatencyRegression
        expr: |
          size:weft_speed:rate5m
          < on (job, model_name, kernel, size) group_left
            0.75 * avg by (job, model_name, kernel, size) (
              quantile_over_time(0.1, size:weft_speed:rate5m[1d] offset 1h)
            )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.kernel }} kernel on {{ $labels.instance }} takes a third longer for the same work."

      # A busy engine has a worker whose counts stand still, or a target that is labelled as Weft's has no counts.
      - alert: WeftMetricsMissing
        expr: |
          group by (job, instance) (
            (
              weft_build_info
              and on (job, instance, engine) rate(vllm:iteration_tokens_total_sum[5m]) > 0
              unless on (job, instance, engine, rank) rate(weft_kernel_launches_total[5m]) > 0
            ) or (
              rate(vllm:iteration_tokens_total_sum{attention="weft"}[5m]) > 0
              unless on (job, instance) weft_build_info
            )
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is serving, but reports no launches of Weft's kernels."
