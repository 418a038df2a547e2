# For `promtool test rules`. Series have one sample a minute.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: shares of time and of the peaks
    interval: 1m
    input_series:
      - series: weft_kernel_duration_seconds_sum{engine="0", rank="0", kernel="decode", tier="portable", size="large"}
        values: 0+4x10
      - series: weft_kernel_duration_seconds_sum{engine="0", rank="0", kernel="decode", tier="portable", size="small"}
        values: 0+2x10
      - series: weft_kernel_duration_seconds_sum{engine="0", rank="1", kernel="prefill", tier="hopper", size="huge"}
        values: 0+12x10
      - series: weft_kernel_moved_bytes_total{engine="0", rank="0", kernel="decode", tier="portable", size="large"}
        values: 0+4800x10
      - series: weft_kernel_flops_total{engine="0", rank="1", kernel="prefill", tier="hopper", size="huge"}
        values: 0+36000x10
      - series: weft_device_peak_bytes_per_second{engine="0", rank="0"}
        values: 1000x10
      - series: weft_device_peak_flops_per_second{engine="0", rank="1"}
        values: 5000x10
      - series: vllm:num_requests_running{engine="0"}
        values: 0 0 0 0 0 3 0 7 0 1 0
    promql_expr_test:
      - expr: round(100 * worker:weft_time_share:ratio5m)
        eval_time: 10m
        exp_samples:
          - { labels: '{engine="0", rank="0"}', value: 10 }
          - { labels: '{engine="0", rank="1"}', value: 20 }
      # The engine was busy half of the time, or 2 samples in 5 where ranges leave out their start (Prometheus 3).
      - expr: round(worker:weft_step_share:ratio5m / worker:weft_time_share:ratio5m - 0.1)
        eval_time: 10m
        exp_samples:
          - { labels: '{engine="0", rank="0"}', value: 2 }
          - { labels: '{engine="0", rank="1"}', value: 2 }
      - expr: worker:weft_step_share:ratio5m
        eval_time: 4m
        exp_samples: []
      - expr: round(100 * kernel:weft_memory_peak_share:ratio5m)
        eval_time: 10m
        exp_samples: [{ labels: '{engine="0", rank="0", kernel="decode", tier="portable"}', value: 80 }]
      - expr: round(100 * kernel:weft_compute_peak_share:ratio5m)
        eval_time: 10m
        exp_samples: [{ labels: '{engine="0", rank="1", kernel="prefill", tier="hopper"}', value: 60 }]

  - name: slow path
    interval: 1m
    input_series:
      # It fell back at capture only, and replays the portable kernel until it goes idle.
      - series: weft_fallbacks_total{instance="graph", reason="head_size"}
        values: 32x40
      - series: weft_kernel_launches_total{instance="graph", kernel="prefill", tier="portable"}
        values: 0+100x20 2000x20
      - series: weft_kernel_launches_total{instance="cpu", kernel="reference", tier="pytorch"}
        values: 0+5x20 100x20
      # A latent in float32 keeps its decodes on the portable kernel. Its prefills fell back in warm-up only.
      - series: weft_fallbacks_total{instance="mla-fp32", reason="mla_dtype"}
        values: 32x40
      - series: weft_fallbacks_total{instance="mla-fp32", reason="head_size"}
        values: 32x40
      - series: weft_kernel_launches_total{instance="mla-fp32", kernel="decode", tier="portable"}
        values: 0+100x20 2000x20
      - series: weft_kernel_launches_total{instance="mla-fp32", kernel="prefill", tier="portable"}
        values: 0x40
      # Silent: an MLA decode fell back once, and portable prefills are not its doing.
      - series: weft_fallbacks_total{instance="mla-once", reason="mla_options"}
        values: 1x40
      - series: weft_kernel_launches_total{instance="mla-once", kernel="decode", tier="hopper"}
        values: 0+100x40
      - series: weft_kernel_launches_total{instance="mla-once", kernel="prefill", tier="portable"}
        values: 0+100x40
      # Sparse attention leaves its Hopper kernel, in a model that has no dense prefill.
      - series: weft_fallbacks_total{instance="sparse", reason="sparse_layout"}
        values: 32x40
      - series: weft_kernel_launches_total{instance="sparse", kernel="sparse", tier="portable"}
        values: 0+100x20 2000x20
      # Silent: it fell back once, portable prefills are not its doing, and the indexer has no other tier.
      - series: weft_fallbacks_total{instance="sparse-once", reason="sparse_options"}
        values: 1x40
      - series: weft_kernel_launches_total{instance="sparse-once", kernel="sparse", tier="hopper"}
        values: 0+100x40
      - series: weft_kernel_launches_total{instance="sparse-once", kernel="prefill", tier="portable"}
        values: 0+100x40
      - series: weft_kernel_launches_total{instance="sparse-once", kernel="indexer", tier="portable"}
        values: 0+100x40
      # A trainer's backward pass leaves its Hopper kernel, and its forward pass does not.
      - series: weft_fallbacks_total{instance="trainer", reason="backward_options"}
        values: 32x40
      - series: weft_kernel_launches_total{instance="trainer", kernel="backward", tier="portable"}
        values: 0+100x20 2000x20
      # Silent: it fell back once, and portable prefills are not its doing.
      - series: weft_fallbacks_total{instance="trainer-once", reason="backward_layout"}
        values: 1x40
      - series: weft_kernel_launches_total{instance="trainer-once", kernel="prefill", tier="portable"}
        values: 0+100x40
      # Silent: the portable kernel is the best that this GPU has.
      - series: weft_kernel_launches_total{instance="a100", kernel="prefill", tier="portable"}
        values: 0+100x40
      # Silent: it fell back in warm-up only, and without MLA a portable decode is no slow path.
      - series: weft_fallbacks_total{instance="once", reason="layout"}
        values: 1x40
      - series: weft_kernel_launches_total{instance="once", kernel="prefill", tier="portable"}
        values: 1x40
      - series: weft_kernel_launches_total{instance="once", kernel="prefill", tier="hopper"}
        values: 0+100x40
      - series: weft_kernel_launches_total{instance="once", kernel="decode", tier="portable"}
        values: 0+100x40
    alert_rule_test:
      - { alertname: WeftSlowPath, eval_time: 5m }
      - alertname: WeftSlowPath
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: graph, reason: head_size }
            exp_annotations: { summary: "Attention on graph is taking a slow path: head_size." }
          - exp_labels: { severity: warning, instance: mla-fp32, reason: mla_dtype }
            exp_annotations: { summary: "Attention on mla-fp32 is taking a slow path: mla_dtype." }
          - exp_labels: { severity: warning, instance: sparse, reason: sparse_layout }
            exp_annotations: { summary: "Attention on sparse is taking a slow path: sparse_layout." }
          - exp_labels: { severity: warning, instance: trainer, reason: backward_options }
            exp_annotations: { summary: "Attention on trainer is taking a slow path: backward_options." }
          - exp_labels: { severity: warning, instance: cpu, reason: cpu_tensors }
            exp_annotations: { summary: "Attention on cpu is taking a slow path: cpu_tensors." }
      - { alertname: WeftSlowPath, eval_time: 30m }

  - name: compiling
    interval: 1m
    input_series:
      - series: weft_compilations_total{instance="late", phase="serving"}
        values: 0x19 1x40
      - series: weft_compilations_total{instance="before-first-scrape", phase="serving"}
        values: _x20 2x40
      # Silent: it compiles in warm-up only, also after its restart.
      - series: weft_compilations_total{instance="warm", phase="warmup"}
        values: 0 4 9x15 0 4 9x40
      - series: weft_compilations_total{instance="warm", phase="serving"}
        values: 0x60
    alert_rule_test:
      - { alertname: WeftCompiledWhileServing, eval_time: 15m }
      - alertname: WeftCompiledWhileServing
        eval_time: 22m
        exp_alerts:
          - exp_labels: { severity: warning, instance: late, phase: serving }
            exp_annotations: { summary: Requests on late waited for a kernel to compile. }
          - exp_labels: { severity: warning, instance: before-first-scrape, phase: serving }
            exp_annotations: { summary: Requests on before-first-scrape waited for a kernel to compile. }
      - { alertname: WeftCompiledWhileServing, eval_time: 35m }

  - name: latency, with every change at minute 90
    interval: 1m
    input_series:
      # A new pod needs twice the time of the old one for the same bytes.
      - series: weft_kernel_duration_seconds_sum{job="upgraded", instance="old", kernel="decode", size="large"}
        values: 0+6x90
      - series: weft_kernel_moved_bytes_total{job="upgraded", instance="old", kernel="decode", size="large"}
        values: 0+600x90
      - series: weft_kernel_duration_seconds_sum{job="upgraded", instance="new", kernel="decode", size="large"}
        values: _x90 0+12x30
      - series: weft_kernel_moved_bytes_total{job="upgraded", instance="new", kernel="decode", size="large"}
        values: _x90 0+600x30
      - series: weft_kernel_duration_seconds_sum{job="throttled", instance="hot", kernel="prefill", size="huge"}
        values: 0+6x89 540+9x30
      - series: weft_kernel_flops_total{job="throttled", instance="hot", kernel="prefill", size="huge"}
        values: 0+600x120
      - series: weft_kernel_duration_seconds_sum{job="sparse", instance="hot", kernel="sparse", size="large"}
        values: 0+6x89 540+9x30
      - series: weft_kernel_moved_bytes_total{job="sparse", instance="hot", kernel="sparse", size="large"}
        values: 0+600x120
      # Silent: graphs are replayed without a call of Weft, and four samples in five are dropped.
      - series: weft_kernel_launches_total{job="dropping", kernel="decode"}
        values: 0+1000x120
      - series: weft_dropped_samples_total{job="dropping"}
        values: 0x89 0+800x30
      - series: weft_kernel_duration_seconds_sum{job="dropping", kernel="decode", size="large"}
        values: 0+6x89 540+1.2x30
      - series: weft_kernel_moved_bytes_total{job="dropping", kernel="decode", size="large"}
        values: 0+600x89 54000+120x30
      # Silent: launches take three times as long because they do three times the work.
      - series: weft_kernel_duration_seconds_sum{job="longer", kernel="decode", size="large"}
        values: 0+6x89 540+18x30
      - series: weft_kernel_moved_bytes_total{job="longer", kernel="decode", size="large"}
        values: 0+600x89 54000+1800x30
      # Silent: all but idle.
      - series: weft_kernel_duration_seconds_sum{job="quiet", kernel="decode", size="large"}
        values: 0+6x89 540+0.1x30
      - series: weft_kernel_moved_bytes_total{job="quiet", kernel="decode", size="large"}
        values: 0+600x89 54000+1x30
      # Silent: a small launch is mostly fixed cost.
      - series: weft_kernel_duration_seconds_sum{job="small", kernel="decode", size="small"}
        values: 0+6x120
      - series: weft_kernel_moved_bytes_total{job="small", kernel="decode", size="small"}
        values: 0+600x89 54000+60x30
    alert_rule_test:
      - { alertname: WeftLatencyRegression, eval_time: 100m }
      - alertname: WeftLatencyRegression
        eval_time: 115m
        exp_alerts:
          - exp_labels: { severity: warning, job: upgraded, instance: new, kernel: decode, size: large, unit: bytes }
            exp_annotations: { summary: The decode kernel on new takes a third longer for the same work. }
          - exp_labels: { severity: warning, job: throttled, instance: hot, kernel: prefill, size: huge, unit: flops }
            exp_annotations: { summary: The prefill kernel on hot takes a third longer for the same work. }
          - exp_labels: { severity: warning, job: sparse, instance: hot, kernel: sparse, size: large, unit: bytes }
            exp_annotations: { summary: The sparse kernel on hot takes a third longer for the same work. }
    promql_expr_test:
      - expr: count_over_time(ALERTS{job="dropping"}[2h])
        eval_time: 2h
        exp_samples: []

  - name: missing metrics
    interval: 1m
    input_series:
      - series: vllm:iteration_tokens_total_sum{instance="none", engine="0", attention="weft"}
        values: 0+100x30
      # One of two workers stops publishing at minute 5.
      - series: vllm:iteration_tokens_total_sum{instance="stuck", engine="0"}
        values: 0+100x30
      - series: weft_build_info{instance="stuck", engine="0", rank="0"}
        values: 1x30
      - series: weft_build_info{instance="stuck", engine="0", rank="1"}
        values: 1x30
      - series: weft_kernel_launches_total{instance="stuck", engine="0", rank="0", kernel="decode"}
        values: 0+100x30
      - series: weft_kernel_launches_total{instance="stuck", engine="0", rank="1", kernel="decode"}
        values: 0+100x5 500x25
      # Silent: one engine works and reports it, and the other is idle.
      - series: vllm:iteration_tokens_total_sum{instance="well", engine="0", attention="weft"}
        values: 0+100x30
      - series: vllm:iteration_tokens_total_sum{instance="well", engine="1", attention="weft"}
        values: 9x30
      - series: weft_build_info{instance="well", engine="0", rank="0", attention="weft"}
        values: 1x30
      - series: weft_build_info{instance="well", engine="1", rank="0", attention="weft"}
        values: 1x30
      - series: weft_kernel_launches_total{instance="well", engine="0", rank="0", kernel="decode", attention="weft"}
        values: 0+100x30
    alert_rule_test:
      - { alertname: WeftMetricsMissing, eval_time: 8m }
      - alertname: WeftMetricsMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: none }
            exp_annotations: { summary: "none is serving, but reports no launches of Weft's kernels." }
          - exp_labels: { severity: warning, instance: stuck }
            exp_annotations: { summary: "stuck is serving, but reports no launches of Weft's kernels." }

  - name: wrong results
    interval: 1m
    input_series:
      # One wrong result at minute 10, and a restart at minute 100.
      - series: weft_verifications_total{instance="late", outcome="mismatch"}
        values: 0x9 1x89 0x10
      - series: weft_verifications_total{instance="before-first-scrape", outcome="mismatch"}
        values: _x10 3x89 0x10
      # Silent.
      - series: weft_verifications_total{instance="right", outcome="mismatch"}
        values: 0x110
      - series: weft_verifications_total{instance="right", outcome="match"}
        values: 0+5x110
      - series: weft_verifications_total{instance="right", outcome="skipped"}
        values: 0+1x110
    alert_rule_test:
      - { alertname: WeftVerifyMismatch, eval_time: 9m }
      - alertname: WeftVerifyMismatch
        eval_time: 10m
        exp_alerts: &wrong
          - exp_labels: { severity: critical, instance: late }
            exp_annotations: { summary: Attention on late gave a result that differs from the reference. }
          - exp_labels: { severity: critical, instance: before-first-scrape }
            exp_annotations: { summary: Attention on before-first-scrape gave a result that differs from the reference. }
      - { alertname: WeftVerifyMismatch, eval_time: 99m, exp_alerts: *wrong }
      - { alertname: WeftVerifyMismatch, eval_time: 101m }

  - name: layers that bypass Weft
    interval: 1m
    input_series:
      - series: weft_layers{instance="some", rank="0", backend="other"}
        values: 2x10
      - series: weft_layers{instance="some", rank="1", backend="other"}
        values: 2x10
      # Silent.
      - series: weft_layers{instance="none", rank="0", backend="other"}
        values: 0x10
      - series: weft_layers{instance="none", rank="0", backend="weft"}
        values: 32x10
    alert_rule_test:
      - { alertname: WeftLayersBypassed, eval_time: 4m }
      - alertname: WeftLayersBypassed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: some }
            exp_annotations: { summary: "Attention layers on some bypass Weft: 2 in one worker." }

  - name: canaries, beside baselines that take 0.1 s to a first token and 0.01 s between tokens
    interval: 1m
    input_series:
      # Slower in both, and removed at minute 40.
      - series: vllm:time_to_first_token_seconds_sum{job="slow", track="baseline"}
        values: 0+18x60
      - series: vllm:time_to_first_token_seconds_count{job="slow", track="baseline"}
        values: 0+180x60
      - series: vllm:inter_token_latency_seconds_sum{job="slow", track="baseline"}
        values: 0+180x60
      - series: vllm:inter_token_latency_seconds_count{job="slow", track="baseline"}
        values: 0+18000x60
      - series: vllm:time_to_first_token_seconds_sum{job="slow", track="canary"}
        values: 0+7.8x39 stale
      - series: vllm:time_to_first_token_seconds_count{job="slow", track="canary"}
        values: 0+60x39 stale
      - series: vllm:inter_token_latency_seconds_sum{job="slow", track="canary"}
        values: 0+69x39 stale
      - series: vllm:inter_token_latency_seconds_count{job="slow", track="canary"}
        values: 0+6000x39 stale
      # Silent: within both margins.
      - series: vllm:time_to_first_token_seconds_sum{job="close", track="baseline"}
        values: 0+18x60
      - series: vllm:time_to_first_token_seconds_count{job="close", track="baseline"}
        values: 0+180x60
      - series: vllm:inter_token_latency_seconds_sum{job="close", track="baseline"}
        values: 0+180x60
      - series: vllm:inter_token_latency_seconds_count{job="close", track="baseline"}
        values: 0+18000x60
      - series: vllm:time_to_first_token_seconds_sum{job="close", track="canary"}
        values: 0+7.2x60
      - series: vllm:time_to_first_token_seconds_count{job="close", track="canary"}
        values: 0+60x60
      - series: vllm:inter_token_latency_seconds_sum{job="close", track="canary"}
        values: 0+63x60
      - series: vllm:inter_token_latency_seconds_count{job="close", track="canary"}
        values: 0+6000x60
      # Silent: one request a minute says too little.
      - series: vllm:time_to_first_token_seconds_sum{job="quiet", track="baseline"}
        values: 0+18x60
      - series: vllm:time_to_first_token_seconds_count{job="quiet", track="baseline"}
        values: 0+180x60
      - series: vllm:inter_token_latency_seconds_sum{job="quiet", track="baseline"}
        values: 0+180x60
      - series: vllm:inter_token_latency_seconds_count{job="quiet", track="baseline"}
        values: 0+18000x60
      - series: vllm:time_to_first_token_seconds_sum{job="quiet", track="canary"}
        values: 0+1x60
      - series: vllm:time_to_first_token_seconds_count{job="quiet", track="canary"}
        values: 0+1x60
      - series: vllm:inter_token_latency_seconds_sum{job="quiet", track="canary"}
        values: 0+10x60
      - series: vllm:inter_token_latency_seconds_count{job="quiet", track="canary"}
        values: 0+100x60
    alert_rule_test:
      - { alertname: WeftCanarySlower, eval_time: 14m }
      - alertname: WeftCanarySlower
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, job: slow, track: canary, latency: first_token }
            exp_annotations: { summary: "The canary of slow is slower than its baseline: first_token." }
          - exp_labels: { severity: warning, job: slow, track: canary, latency: between_tokens }
            exp_annotations: { summary: "The canary of slow is slower than its baseline: between_tokens." }
      - { alertname: WeftCanarySlower, eval_time: 42m }

  - name: a server that has gone idle, and busy ones without Weft, raise nothing
    interval: 1m
    input_series:
      - series: vllm:iteration_tokens_total_sum{instance="other", engine="0", attention="auto"}
        values: 0+100x120
      - series: vllm:iteration_tokens_total_sum{instance="unlabelled", engine="0"}
        values: 0+100x120
      - series: vllm:iteration_tokens_total_sum{instance="idle", engine="0", attention="weft"}
        values: 0+100x30 3000x90
      - series: weft_build_info{instance="idle", engine="0"}
        values: 1x120
      - series: weft_compilations_total{instance="idle", engine="0", phase="serving"}
        values: 0x120
      - series: weft_fallbacks_total{instance="idle", engine="0", reason="dtype"}
        values: 8x120
      - series: weft_kernel_launches_total{instance="idle", engine="0", kernel="prefill", tier="portable"}
        values: 8x120
      - series: weft_kernel_launches_total{instance="idle", engine="0", kernel="decode", tier="portable"}
        values: 0+100x30 3000x90
      - series: weft_kernel_duration_seconds_sum{instance="idle", engine="0", kernel="decode", size="large"}
        values: 0+6x30 180x90
      - series: weft_kernel_moved_bytes_total{instance="idle", engine="0", kernel="decode", size="large"}
        values: 0+600x30 18000x90
    promql_expr_test:
      - expr: count_over_time(ALERTS[2h])
        eval_time: 2h
        exp_samples: []
