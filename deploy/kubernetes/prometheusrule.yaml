# Generated from deploy/prometheus/alerts.yml by `python -m tools.generate`. Do not edit.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gradwatch
spec:
  # Only critical alerts page. docs/runbook.md says what to do about each.
  #
  # A run is (namespace, run): a Kubernetes Job's name is unique only in its namespace. Elsewhere that label is absent.
  # A watch is (namespace, instance, run, rank, model). A Pushgateway serves a dead watch's last values until they are
  # deleted, so each rule drops the watches whose push_time_seconds is old. Scraped watches have no such series.
  groups:
    - name: gradwatch
      # The rules run in order: an alert sees what was recorded above it in the same evaluation.
      interval: 5s
      rules:
        # The start time of the process that has a finding open, and then one 0 if that same process resolves it.
        # A restarted process has the same labels, so nothing else tells a resolved finding from one that it lacks.
        - record: gradwatch:finding:opened_by
          expr: |
            gradwatch_finding_info{severity=~"warning|critical"}
              * on (namespace, instance, run, rank, model) group_left ()
              max by (namespace, instance, run, rank, model) (gradwatch_start_time_seconds)
            or 0 * (
              last_over_time(gradwatch:finding:opened_by[5m])
                == on (namespace, instance, run, rank, model) group_left ()
                max by (namespace, instance, run, rank, model) (gradwatch_start_time_seconds)
            )

        # Findings that were open when a process ended count for five more minutes, even if another has taken its
        # place: a crash may be in one scrape only, and Alertmanager drops an alert that ends before it is sent.
        - record: gradwatch:finding:open
          expr: |
            topk by (namespace, run, rank, model, kind, severity, subject, location) (1,
            max by (namespace, run, rank, model, kind, severity, subject, location, fix) (
              (
                gradwatch_finding_info{severity=~"warning|critical"}
                or (
                  last_over_time(gradwatch_finding_info{severity=~"warning|critical"}[5m])
                  unless last_over_time(gradwatch:finding:opened_by[5m]) == 0
                  unless on (namespace, instance, run, rank, model) (
                    gradwatch_start_time_seconds and changes(gradwatch_start_time_seconds[5m]) == 0
                  )
                )
              )
              unless on (namespace, instance, run, rank, model) (time() - last_over_time(push_time_seconds[5m]) > 5 * 60)
            ))

        # `python -m tools.generate` keeps the kinds of this alert and the next two up to date.
        - alert: GradwatchLeak
          expr: gradwatch:finding:open{kind=~"graph_growth|graph_leak|model_leak|tensor_leak|host_leak|hook_leak|slowdown"}
          # The alert carries the finding's own severity. It drops the fix, or new wording would be a new alert.
          labels: &without_fix {fix: ""}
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
              {{- else if eq $labels.kind "slowdown" }}makes each step slower
              {{- else }}leaks{{ end }} [{{ $labels.kind }}]
            description: The job's log has the whole diagnosis. `gradwatch explain {{ $labels.kind }}` gives the background.
            fix: &fix "{{ $labels.fix }}"
            runbook: docs/runbook.md#gradwatchleak
            runbook_path: /d/gradwatch-runbook?viewPanel=1

        - alert: GradwatchDesync
          expr: |
            gradwatch:finding:open{kind=~"inplace_modified|graph_reused|stale_graph|grad_mismatch|state_mismatch|layer_mismatch|unregistered_parameter|shared_parameter|stale_parameter|untracked_parameter|untied_parameter|state_lost|stale_scheduler|stale_copy|pruned_regrowth|replica_drift"}
          labels: *without_fix
          annotations:
            summary: >-
              run {{ $labels.run }}, rank {{ $labels.rank }}: `{{ $labels.subject }}`
              {{- with $labels.location }} ({{ . }}){{ end }}
              {{ if eq $labels.kind "replica_drift" }}differs between ranks
              {{- else }}is out of step with training{{ end }} [{{ $labels.kind }}]
            description: The job's log has the whole diagnosis. `gradwatch explain {{ $labels.kind }}` gives the background.
            fix: *fix
            runbook: docs/runbook.md#gradwatchdesync
            runbook_path: /d/gradwatch-runbook?viewPanel=2

        - alert: GradwatchNotLearning
          expr: gradwatch:finding:open{kind=~"disconnected_parameter|gradient_buildup|stalled_update|nonfinite_gradient|hang"}
          labels: *without_fix
          annotations:
            summary: >-
              run {{ $labels.run }}, rank {{ $labels.rank }}: `{{ $labels.subject }}`
              {{- with $labels.location }} ({{ . }}){{ end }}
              {{ if eq $labels.kind "disconnected_parameter" }}gets no gradient
              {{- else if eq $labels.kind "gradient_buildup" }}has a gradient that is never cleared
              {{- else if eq $labels.kind "nonfinite_gradient" }}has become NaN or infinite
              {{- else if eq $labels.kind "hang" }}holds up the whole job
              {{- else }}is not being updated{{ end }} [{{ $labels.kind }}]
            description: The job's log has the whole diagnosis. `gradwatch explain {{ $labels.kind }}` gives the background.
            fix: *fix
            runbook: docs/runbook.md#gradwatchnotlearning
            runbook_path: /d/gradwatch-runbook?viewPanel=3

        # The value is the time left, or 0 where the job is no longer there to say.
        - alert: GradwatchMemoryExhaustion
          expr: |
            gradwatch:finding:open{kind="memory_exhaustion"}
              * on (namespace, run, rank, model) group_left () min by (namespace, run, rank, model) (
                gradwatch_memory_time_left_seconds
                and on (namespace, instance, run, rank, model) gradwatch_state{state="running"} == 1
                unless on (namespace, instance, run, rank, model) (time() - push_time_seconds > 2 * 60)
              )
            or gradwatch:finding:open{kind="memory_exhaustion"} * 0
          labels: *without_fix
          annotations:
            summary: >-
              run {{ $labels.run }}, rank {{ $labels.rank }}: memory
              {{ if gt $value 0.0 }}runs out in {{ humanizeDuration $value }}{{ else }}was running out{{ end }}:
              `{{ $labels.subject }}`{{ with $labels.location }} ({{ . }}){{ end }}
            description: Save a checkpoint while there is time.
            fix: *fix
            runbook: docs/runbook.md#gradwatchmemoryexhaustion
            runbook_path: /d/gradwatch-runbook?viewPanel=4

        - alert: GradwatchOutOfMemory
          expr: gradwatch:finding:open{kind="out_of_memory"}
          labels: *without_fix
          annotations:
            summary: >-
              run {{ $labels.run }}, rank {{ $labels.rank }}: out of memory:
              `{{ $labels.subject }}`{{ with $labels.location }} ({{ . }}){{ end }}
            description: The job's log says what held the memory.
            fix: *fix
            runbook: docs/runbook.md#gradwatchoutofmemory
            runbook_path: /d/gradwatch-runbook?viewPanel=5

        - alert: GradwatchFragmentation
          expr: gradwatch:finding:open{kind="fragmentation"}
          labels: *without_fix
          annotations:
            summary: >-
              run {{ $labels.run }}, rank {{ $labels.rank }}: the allocator retries on `{{ $labels.subject }}`
              with memory to spare
            description: Each retry flushes the cache and stalls the GPU.
            fix: *fix
            runbook: docs/runbook.md#gradwatchfragmentation
            runbook_path: /d/gradwatch-runbook?viewPanel=6

    # These look back over many minutes and wait for minutes, and with hundreds of ranks they take seconds.
    - name: gradwatch-runs
      interval: 30s
      rules:
        - record: gradwatch:watch:running
          expr: |
            max by (namespace, instance, run, rank, model) (gradwatch_state{state="running"} == 1)
            unless on (namespace, instance, run, rank, model) (time() - push_time_seconds > 2 * 60)

        # When each running rank last trained. It is idle only if all its watches are: a teacher may rest meanwhile.
        - record: gradwatch:rank:active_time_seconds
          expr: |
            max by (namespace, run, rank) (
              (
                max by (namespace, instance, run, rank, model) (push_time_seconds)
                or max by (namespace, instance, run, rank, model) (timestamp(gradwatch_idle_seconds))
              )
              - max by (namespace, instance, run, rank, model) (gradwatch_idle_seconds)
              and gradwatch:watch:running
            )

        - record: gradwatch:watch:start_time_seconds
          expr: max by (namespace, instance, run, rank, model) (last_over_time(gradwatch_start_time_seconds[15m]))

        # Ranks seen lately that failed, or that can report their end and have not.
        - record: gradwatch:rank:unfinished
          expr: |
            max by (namespace, run, rank) (
              min by (namespace, run, rank, model) (
                (1 - last_over_time(gradwatch_state{state="finished"}[15m]))
                and on (namespace, instance, run, rank, model) (
                  last_over_time(gradwatch_reports_end[15m]) == 1
                  or last_over_time(gradwatch_state{state="failed"}[15m]) == 1
                )
                unless on (namespace, instance, run, rank, model) (
                  time() - last_over_time(push_time_seconds[15m]) > 15 * 60
                  # That an earlier job of this name finished says nothing of a later one.
                  or last_over_time(gradwatch_state{state="finished"}[15m]) == 1
                  and on (namespace, instance, run, rank, model) gradwatch:watch:start_time_seconds
                    < on (namespace, run, rank, model) group_left ()
                    max by (namespace, run, rank, model) (gradwatch:watch:start_time_seconds)
                )
              )
            ) == 1

        - record: gradwatch:rank:memory_bytes
          expr: |
            (
              label_replace(
                max by (namespace, run, rank) (
                  sum without (device) (gradwatch_device_allocated_bytes or gradwatch_cuda_allocated_bytes)
                ),
                "memory", "GPU", "", ""
              )
              or label_replace(max by (namespace, run, rank) (gradwatch_host_used_bytes), "memory", "host", "", "")
            )
            and on (namespace, run, rank) gradwatch:watch:running

        # The floor now over the peak an hour ago, so that a spike on either side is not growth.
        - record: gradwatch:rank:memory_growth_ratio
          expr: |
            min_over_time(gradwatch:rank:memory_bytes[10m])
            / (max_over_time(gradwatch:rank:memory_bytes[10m] offset 1h) > 0)

        - alert: GradwatchStalled
          expr: count by (namespace, run) (time() - gradwatch:rank:active_time_seconds > 15 * 60)
          labels:
            severity: warning
          annotations:
            summary: >-
              run {{ $labels.run }}: no forward, backward or step for 15 minutes on {{ $value }} of its ranks
              {{- $run := printf "namespace=%q, run=%q" $labels.namespace $labels.run }}
              {{- range printf "bottomk(1, gradwatch:rank:active_time_seconds{%s})" $run | query -}}
              ; rank {{ .Labels.rank }} stopped first
              {{- with printf "gradwatch_finding_info{kind='hang', rank='%s', %s}" .Labels.rank $run | query -}}
              {{ with . | first | label "location" }}, at {{ . }}{{ end }}{{ end }}{{ end }}
            description: The processes are alive but not training.
            runbook: docs/runbook.md#gradwatchstalled
            runbook_path: /d/gradwatch-runbook?viewPanel=7

        # The wait lets a restart come up.
        - alert: GradwatchVanished
          expr: count by (namespace, run) (gradwatch:rank:unfinished) unless on (namespace, run) gradwatch:watch:running
          for: 3m
          labels:
            severity: warning
          annotations:
            summary: >-
              run {{ $labels.run }}: {{ $value }} of its ranks went away without finishing
              {{- $run := printf "namespace=%q, run=%q" $labels.namespace $labels.run }}
              {{- with printf "last_over_time(gradwatch_state{state='failed', %s}[15m]) == 1" $run | query -}}
              ; rank {{ sortByLabel "rank" . | first | label "rank" }} ended with an error
              {{- else }}{{ with printf "gradwatch:rank:unfinished{%s}" $run | query -}}
              ; rank {{ sortByLabel "rank" . | first | label "rank" }} was killed or is unreachable{{ end }}{{ end }}
            description: It crashed, was killed or preempted, or can no longer be reached.
            runbook: docs/runbook.md#gradwatchvanished
            runbook_path: /d/gradwatch-runbook?viewPanel=8

        # Ranks are scraped at different moments, so those whose shapes changed lately are not compared.
        - alert: GradwatchRanksDisagree
          expr: |
            count by (namespace, run, model) (
              count_values by (namespace, run, model) (
                "digest",
                gradwatch_parameter_shape_digest
                and changes(gradwatch_parameter_shape_digest[2m]) == 0
                and on (namespace, instance, run, rank, model) gradwatch:watch:running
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
            runbook_path: /d/gradwatch-runbook?viewPanel=9

        # Each rank is compared with its own past: pipeline stages and experts differ in size by design.
        - alert: GradwatchRankGrowing
          expr: |
            (gradwatch:rank:memory_growth_ratio - 1 > 0.25)
            and (
              gradwatch:rank:memory_bytes - max_over_time(gradwatch:rank:memory_bytes[10m] offset 1h) > 512 * 1024 * 1024
            )
            and on (namespace, run, memory) (
              count by (namespace, run, memory) (gradwatch:rank:memory_growth_ratio < 1.05)
              >= count by (namespace, run, memory) (gradwatch:rank:memory_growth_ratio) / 2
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
            runbook_path: /d/gradwatch-runbook?viewPanel=10

        # An older torch may lack saved_tensors, which only sizes what the other probes find.
        - alert: GradwatchBlind
          expr: |
            count by (namespace, run, probe) (
              min by (namespace, run, rank, probe) (
                gradwatch_probe_up{probe!="saved_tensors"}
                and on (namespace, instance, run, rank, model) gradwatch:watch:running
              ) == 0
            )
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "run {{ $labels.run }}: the {{ $labels.probe }} probe is off on {{ $value }} of its ranks"
            description: Training is unaffected, but the faults that this probe finds go unreported.
            runbook: docs/runbook.md#gradwatchblind
            runbook_path: /d/gradwatch-runbook?viewPanel=11
