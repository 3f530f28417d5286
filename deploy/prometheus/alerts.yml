# Only critical alerts page. docs/runbook.md says what to do about each.
#
# A watch is (instance, run, rank, model). A Pushgateway serves a dead watch's last values until they are
# deleted, so each rule drops the watches whose push_time_seconds is old. Scraped watches have no such series.
groups:
  - name: gradwatch
    # The rules run in order: an alert sees what was recorded above it in the same evaluation.
    interval: 5s
    rules:
      - record: gradwatch:watch:running
        expr: |
          max by (instance, run, rank, model) (gradwatch_state{state="running"} == 1)
          unless on (instance, run, rank, model) (time() - push_time_seconds > 2 * 60)

      # Findings that were open when a watch ended count for five more minutes: a crash may be in one scrape only.
      - record: gradwatch:finding:open
        expr: |
          max by (run, rank, model, kind, severity, subject, location) (
            (
              gradwatch_finding_info{severity=~"warning|critical"}
              or (
                last_over_time(gradwatch_finding_info{severity=~"warning|critical"}[5m])
                and on (instance, run, rank, model, kind, severity) last_over_time(gradwatch_findings_active[5m]) > 0
                unless on (instance, run, rank, model) gradwatch_findings_active
              )
            )
            unless on (instance, run, rank, model) (time() - last_over_time(push_time_seconds[5m]) > 5 * 60)
          )

      - record: gradwatch:rank:memory_bytes
        expr: |
          (
            label_replace(
              max by (run, rank) (
                sum without (device) (gradwatch_device_allocated_bytes or gradwatch_cuda_allocated_bytes)
              ),
              "memory", "GPU", "", ""
            )
            or label_replace(max by (run, rank) (gradwatch_host_used_bytes), "memory", "host", "", "")
          )
          and on (run, rank) gradwatch:watch:running

      # The floor now over the peak an hour ago, so that a spike on either side is not growth.
      - record: gradwatch:rank:memory_growth_ratio
        expr: |
          min_over_time(gradwatch:rank:memory_bytes[10m])
          / (max_over_time(gradwatch:rank:memory_bytes[10m] offset 1h) > 0)

      # `python -m tools.generate` keeps the kinds of this alert and the next two up to date.
      - alert: GradwatchLeak
        expr: gradwatch:finding:open{kind=~"graph_growth|graph_leak|model_leak|tensor_leak|host_leak|hook_leak"}
        # No severity here: the alert carries the finding's own.
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: `{{ $labels.subject }}`
            {{- with $labels.location }} ({{ . }}){{ end }}
            {{ if eq $labels.kind "graph_leak" }}retains graphs
            {{- else if eq $labels.kind "graph_growth" }}makes each backward longer
            {{- else if eq $labels.kind "tensor_leak" }}piles up tensors
            {{- else if eq $labels.kind "hook_leak" }}piles up hooks
            {{- else if eq $labels.kind "model_leak" }}keeps finished models
            {{- else if eq $labels.kind "host_leak" }}piles up host memory
            {{- else }}leaks{{ end }} [{{ $labels.kind }}]
          description: The job's log has the fix. `gradwatch explain {{ $labels.kind }}` gives the background.
          runbook: docs/runbook.md#gradwatchleak

      - alert: GradwatchDesync
        expr: |
          gradwatch:finding:open{kind=~"inplace_modified|graph_reused|stale_graph|grad_mismatch|state_mismatch|layer_mismatch|unregistered_parameter|shared_parameter|stale_parameter|untracked_parameter|untied_parameter|state_lost|stale_scheduler|stale_copy|pruned_regrowth"}
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: `{{ $labels.subject }}`
            {{- with $labels.location }} ({{ . }}){{ end }} is out of step with training [{{ $labels.kind }}]
          description: The job's log has the fix. `gradwatch explain {{ $labels.kind }}` gives the background.
          runbook: docs/runbook.md#gradwatchdesync

      - alert: GradwatchNotLearning
        expr: gradwatch:finding:open{kind=~"disconnected_parameter|gradient_buildup|stalled_update|nonfinite_gradient"}
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: `{{ $labels.subject }}`
            {{- with $labels.location }} ({{ . }}){{ end }}
            {{ if eq $labels.kind "disconnected_parameter" }}gets no gradient
            {{- else if eq $labels.kind "gradient_buildup" }}has a gradient that is never cleared
            {{- else if eq $labels.kind "nonfinite_gradient" }}has become NaN or infinite
            {{- else }}is not being updated{{ end }} [{{ $labels.kind }}]
          description: The job's log has the fix. `gradwatch explain {{ $labels.kind }}` gives the background.
          runbook: docs/runbook.md#gradwatchnotlearning

      # The value is the time left, or 0 where the job is no longer there to say.
      - alert: GradwatchMemoryExhaustion
        expr: |
          gradwatch:finding:open{kind="memory_exhaustion"}
            * on (run, rank, model) group_left () min by (run, rank, model) (
              gradwatch_memory_time_left_seconds and on (instance, run, rank, model) gradwatch:watch:running
            )
          or gradwatch:finding:open{kind="memory_exhaustion"} * 0
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: memory
            {{ if gt $value 0.0 }}runs out in {{ humanizeDuration $value }}{{ else }}was running out{{ end }}:
            `{{ $labels.subject }}`{{ with $labels.location }} ({{ . }}){{ end }}
          description: Save a checkpoint while there is time.
          runbook: docs/runbook.md#gradwatchmemoryexhaustion

      - alert: GradwatchOutOfMemory
        expr: gradwatch:finding:open{kind="out_of_memory"}
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: out of memory:
            `{{ $labels.subject }}`{{ with $labels.location }} ({{ . }}){{ end }}
          description: The job's log says what held the memory.
          runbook: docs/runbook.md#gradwatchoutofmemory

      - alert: GradwatchFragmentation
        expr: gradwatch:finding:open{kind="fragmentation"}
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: the allocator retries on `{{ $labels.subject }}`
            with memory to spare
          description: Each retry flushes the cache and stalls the GPU.
          runbook: docs/runbook.md#gradwatchfragmentation

      # A rank is idle only if all its watches are: a teacher model may rest while the student trains.
      - alert: GradwatchStalled
        expr: |
          count by (run) (
            min by (run, rank) (gradwatch_idle_seconds and on (instance, run, rank, model) gradwatch:watch:running)
            > 15 * 60
          )
        labels:
          severity: warning
        annotations:
          summary: "run {{ $labels.run }}: no forward, backward or step for 15 minutes on {{ $value }} of its ranks"
          description: The processes are alive but not training.
          runbook: docs/runbook.md#gradwatchstalled

      # Seen lately, able to report its end, not finished, and no rank still runs. The wait lets a restart come up.
      - alert: GradwatchVanished
        expr: |
          count by (run) (
            max by (run, rank) (
              min by (run, rank, model) (
                (1 - last_over_time(gradwatch_state{state="finished"}[15m]))
                and on (instance, run, rank, model) last_over_time(gradwatch_reports_end[15m]) == 1
                unless on (instance, run, rank, model) (time() - last_over_time(push_time_seconds[15m]) > 15 * 60)
              )
            ) == 1
          )
          unless on (run) gradwatch:watch:running
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "run {{ $labels.run }}: {{ $value }} of its ranks went away without finishing"
          description: It crashed, was killed or preempted, or can no longer be reached.
          runbook: docs/runbook.md#gradwatchvanished

      # Ranks are scraped at different moments, so those whose shapes changed lately are not compared.
      - alert: GradwatchRanksDisagree
        expr: |
          count by (run, model) (
            count_values by (run, model) (
              "digest",
              gradwatch_parameter_shape_digest
              and changes(gradwatch_parameter_shape_digest[2m]) == 0
              and on (instance, run, rank, model) gradwatch:watch:running
            )
          ) > 1
        # Longer than a killed rank's last push counts as running, in case its restart has other shapes.
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "run {{ $labels.run }}: the DDP ranks of {{ $labels.model }} hold {{ $value }} different sets of parameter shapes"
          description: Gradients are averaged across parameters that do not match.
          runbook: docs/runbook.md#gradwatchranksdisagree

      # Each rank is compared with its own past: pipeline stages and experts differ in size by design.
      - alert: GradwatchRankGrowing
        expr: |
          (gradwatch:rank:memory_growth_ratio - 1 > 0.25)
          and (
            gradwatch:rank:memory_bytes - max_over_time(gradwatch:rank:memory_bytes[10m] offset 1h) > 512 * 1024 * 1024
          )
          and on (run, memory) (
            count by (run, memory) (gradwatch:rank:memory_growth_ratio < 1.05)
            >= count by (run, memory) (gradwatch:rank:memory_growth_ratio) / 2
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            run {{ $labels.run }}, rank {{ $labels.rank }}: {{ $labels.memory }} memory grew
            {{ humanizePercentage $value }} in an hour while its peers stayed flat
          description: Look at what only this rank does.
          runbook: docs/runbook.md#gradwatchrankgrowing

      # An older torch never has saved_tensors, which only sizes what the other probes find.
      - alert: GradwatchBlind
        expr: |
          count by (run, probe) (
            min by (run, rank, probe) (
              gradwatch_probe_up{probe!="saved_tensors"} and on (instance, run, rank, model) gradwatch:watch:running
            ) == 0
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "run {{ $labels.run }}: the {{ $labels.probe }} probe is off on {{ $value }} of its ranks"
          description: Training is unaffected, but the faults that this probe finds go unreported.
          runbook: docs/runbook.md#gradwatchblind
