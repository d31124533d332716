# Prometheus alert rules for the dashboard's /metrics. docs/monitoring.md says how to use them.
groups:
  - name: workhorse
    rules:
      - alert: WorkhorseMetricsMissing
        expr: absent(workhorse_workers)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The dashboard or its database does not answer, so no other Workhorse alert can fire.

      - alert: WorkhorseNoWorker
        expr: workhorse_workers == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is live.

      - alert: WorkhorseQueueNotConsumed
        expr: workhorse_queue_consumers == 0 and ignoring (state) workhorse_messages{state=~"ready|blocked"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The queue {{ $labels.queue }} has messages, and nothing consumes it.

      # On the wait and not the depth, because a deep queue that drains is healthy.
      - alert: WorkhorseQueueSlow
        expr: workhorse_queue_wait_seconds > 300 unless workhorse_queue_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The next message of {{ $labels.queue }} has waited {{ $value | humanizeDuration }}.

      # Messages behind a full limit add nothing to the wait, so this finds a task that hangs in a limit's slot.
      - alert: WorkhorseQueueStalled
        expr: |
          workhorse_messages{state="blocked"} > 0
            and ignoring (state) workhorse_messages{state="claimed"} > 0
            unless on (job, queue) label_replace(
              increase(celery_task_received_total[5m]) > 0, "queue", "$1", "queue_name", "(.*)")
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The queue {{ $labels.queue }} has blocked messages, and no task of it has ended for half an hour.

      - alert: WorkhorseQueueLeftPaused
        expr: workhorse_queue_paused == 1 and ignoring (state) workhorse_messages{state=~"ready|blocked"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The queue {{ $labels.queue }} has been paused for an hour with messages waiting.

      - alert: WorkhorseTasksLeftPaused
        expr: time() - workhorse_tasks_paused_since_timestamp_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.paused_by }} paused {{ or $labels.task "tagged tasks" }} over an hour ago.'

      - alert: WorkhorseOrderedKeyHeld
        expr: workhorse_held_keys > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A dead letter of {{ $labels.task }} holds up the later calls of its key.

      - alert: WorkhorseMessagesStuck
        expr: workhorse_stuck_messages > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A message in {{ $labels.queue }} {{ $labels.blocked_on }}, which no live worker has.

      - alert: WorkhorseTaskFailing
        expr: |
          sum without (hostname, queue_name, exception) (increase(celery_task_failed_total[10m]))
            / (
              sum without (hostname, queue_name, exception) (increase(celery_task_failed_total[10m]))
              + sum without (hostname, queue_name) (increase(celery_task_succeeded_total[10m]))
            ) > 0.05
          and sum without (hostname, queue_name, exception) (increase(celery_task_failed_total[10m])) >= 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the calls of {{ $labels.name }} are failing.'

      # The wait lets a cold start pass, and a short outage that began with the deploy.
      - alert: WorkhorseRegression
        expr: workhorse_regression > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.task }} has a worse {{ $labels.figure }} under release {{ $labels.release }} than under
            {{ $labels.previous_release }}. `celery workhorse doctor` gives the figures.

      - alert: WorkhorseNewDeadLetters
        expr: workhorse_dead_letters > min_over_time(workhorse_dead_letters[15m])
        labels: {severity: warning}
        annotations:
          summary: The queue {{ $labels.queue }} has new dead letters.

      - alert: WorkhorseVacuumBlocked
        expr: workhorse_oldest_snapshot_transactions > 100000 or workhorse_oldest_snapshot_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An old snapshot blocks vacuum. `celery workhorse doctor` names what holds it.

      - alert: WorkhorseHousekeepingFailing
        expr: workhorse_housekeeping_failing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The housekeeping job {{ $labels.name }} fails: {{ $labels.error }}'

      - alert: WorkhorseNoBeat
        expr: workhorse_schedules_overdue{cause="no_beat"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No beat of the app {{ $labels.app_name }} runs, and its ticks are overdue.

      - alert: WorkhorseScheduleOverdue
        expr: workhorse_schedules_overdue{cause!="no_beat"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Ticks of the app {{ $labels.app_name }} are overdue ({{ $labels.cause }}). `celery workhorse doctor` names their schedules.'
