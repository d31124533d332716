# For `promtool test rules`. Each test has a series that must fire and one that must not.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: workhorse_workers, values: 1x10 0x10 stale}
    alert_rule_test:
      - {alertname: WorkhorseNoWorker, eval_time: 13m}
      - {alertname: WorkhorseMetricsMissing, eval_time: 18m}
      - alertname: WorkhorseNoWorker
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No worker is live.}
      - alertname: WorkhorseMetricsMissing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The dashboard or its database does not answer, so no other Workhorse alert can fire.

  - interval: 1m
    input_series:
      - {series: 'workhorse_queue_consumers{queue="typo"}', values: 0x10}
      - {series: 'workhorse_messages{queue="typo", state="ready"}', values: 3x10}
      - {series: 'workhorse_queue_consumers{queue="limited"}', values: 0x10}
      - {series: 'workhorse_messages{queue="limited", state="blocked"}', values: 3x10}
      - {series: 'workhorse_queue_consumers{queue="empty"}', values: 0x10}
      - {series: 'workhorse_messages{queue="empty", state="ready"}', values: 0x10}
      - {series: 'workhorse_queue_consumers{queue="mail"}', values: 2x10}
      - {series: 'workhorse_messages{queue="mail", state="ready"}', values: 9000x10}
    alert_rule_test:
      - alertname: WorkhorseQueueNotConsumed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, queue: typo}
            exp_annotations: {summary: 'The queue typo has messages, and nothing consumes it.'}
          - exp_labels: {severity: critical, queue: limited}
            exp_annotations: {summary: 'The queue limited has messages, and nothing consumes it.'}

  - interval: 1m
    input_series:
      - {series: 'workhorse_queue_wait_seconds{queue="slow"}', values: 600x70}
      - {series: 'workhorse_queue_paused{queue="slow"}', values: 0x70}
      - {series: 'workhorse_queue_wait_seconds{queue="paused"}', values: 600x70}
      - {series: 'workhorse_queue_paused{queue="paused"}', values: 1x70}
      - {series: 'workhorse_messages{queue="paused", state="blocked"}', values: 5x70}
      - {series: 'workhorse_messages{queue="retired", state="ready"}', values: 0x70}
      - {series: 'workhorse_queue_paused{queue="retired"}', values: 1x70}
    alert_rule_test:
      - alertname: WorkhorseQueueSlow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, queue: slow}
            exp_annotations: {summary: The next message of slow has waited 10m 0s.}
      - {alertname: WorkhorseQueueLeftPaused, eval_time: 50m}
      - alertname: WorkhorseQueueLeftPaused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, queue: paused}
            exp_annotations: {summary: The queue paused has been paused for an hour with messages waiting.}

  - interval: 1m
    input_series:
      - {series: 'workhorse_tasks_paused_since_timestamp_seconds{task="send", paused_by="ada"}', values: 0x70}
      - {series: 'workhorse_held_keys{task="deliver"}', values: 2x70}
    alert_rule_test:
      - {alertname: WorkhorseTasksLeftPaused, eval_time: 50m}
      - alertname: WorkhorseTasksLeftPaused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, task: send, paused_by: ada}
            exp_annotations: {summary: ada paused send over an hour ago.}
      - {alertname: WorkhorseOrderedKeyHeld, eval_time: 4m}
      - alertname: WorkhorseOrderedKeyHeld
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, task: deliver}
            exp_annotations: {summary: A dead letter of deliver holds up the later calls of its key.}

  - interval: 1m
    input_series:
      - {series: 'workhorse_stuck_messages{queue="mail", blocked_on="needs version 2 of send"}', values: 4x10}
      - {series: 'workhorse_stuck_messages{queue="mail", blocked_on="needs task deployed"}', values: 4 4 stale}
    alert_rule_test:
      - alertname: WorkhorseMessagesStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, queue: mail, blocked_on: needs version 2 of send}
            exp_annotations: {summary: 'A message in mail needs version 2 of send, which no live worker has.'}

  - interval: 1m
    input_series:
      - {series: 'celery_task_failed_total{name="bad", hostname="a", exception="OSError"}', values: 0+5x20}
      - {series: 'celery_task_failed_total{name="bad", hostname="b", exception="KeyError"}', values: 0+5x20}
      - {series: 'celery_task_succeeded_total{name="bad", hostname="a"}', values: 0+30x20}
      - {series: 'celery_task_failed_total{name="busy", hostname="a", exception="OSError"}', values: 0+5x20}
      - {series: 'celery_task_succeeded_total{name="busy", hostname="a"}', values: 0+1000x20}
      - {series: 'celery_task_failed_total{name="rare", hostname="a", exception="OSError"}', values: 0x12 1x8}
      - {series: 'celery_task_succeeded_total{name="rare", hostname="a"}', values: 0x20}
    alert_rule_test:
      - alertname: WorkhorseTaskFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, name: bad}
            exp_annotations: {summary: 25% of the calls of bad are failing.}

  - interval: 1m
    input_series:
      - {series: 'workhorse_dead_letters{queue="mail"}', values: 7x20 8x30}
      - {series: 'workhorse_dead_letters{queue="redriven"}', values: 7x20 2x30}
    alert_rule_test:
      - alertname: WorkhorseNewDeadLetters
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, queue: mail}
            exp_annotations: {summary: The queue mail has new dead letters.}
      - {alertname: WorkhorseNewDeadLetters, eval_time: 45m}

  - interval: 1m
    input_series:
      - {series: 'workhorse_oldest_snapshot_transactions{job="busy"}', values: 200000x10}
      - {series: 'workhorse_oldest_snapshot_seconds{job="busy"}', values: 1000x10}
      - {series: 'workhorse_oldest_snapshot_transactions{job="well"}', values: 50x10}
      - {series: 'workhorse_oldest_snapshot_seconds{job="well"}', values: 1x10}
    alert_rule_test:
      - alertname: WorkhorseVacuumBlocked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: busy}
            exp_annotations: {summary: An old snapshot blocks vacuum. `celery workhorse doctor` names what holds it.}

  - interval: 1m
    input_series:
      - {series: 'workhorse_messages{queue="hung", state="blocked"}', values: 5x40}
      - {series: 'workhorse_messages{queue="hung", state="claimed"}', values: 1x40}
      - {series: 'celery_task_received_total{queue_name="hung", name="export"}', values: 7x40}
      - {series: 'workhorse_messages{queue="busy", state="blocked"}', values: 5x40}
      - {series: 'workhorse_messages{queue="busy", state="claimed"}', values: 1x40}
      - {series: 'celery_task_received_total{queue_name="busy", name="export"}', values: 0+1x40}
      - {series: 'workhorse_messages{queue="hourly", state="blocked"}', values: 5x40}
      - {series: 'workhorse_messages{queue="hourly", state="claimed"}', values: 0x40}
    alert_rule_test:
      - {alertname: WorkhorseQueueStalled, eval_time: 20m}
      - alertname: WorkhorseQueueStalled
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, queue: hung, state: blocked}
            exp_annotations:
              summary: The queue hung has blocked messages, and no task of it has ended for half an hour.

  - interval: 1m
    input_series:
      - {series: 'workhorse_housekeeping_failing{name="prune_history", error="permission denied"}', values: 1x10}
      - {series: 'workhorse_housekeeping_failing{name="prune_results", error="deadlock detected"}', values: 1 stale}
    alert_rule_test:
      - alertname: WorkhorseHousekeepingFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, name: prune_history, error: permission denied}
            exp_annotations: {summary: 'The housekeeping job prune_history fails: permission denied'}

  - interval: 1m
    input_series:
      - {series: 'workhorse_schedules_overdue{app_name="shop", cause="no_beat"}', values: 3x10}
      - {series: 'workhorse_schedules_overdue{app_name="shop", cause="failing"}', values: 0x10}
      - {series: 'workhorse_schedules_overdue{app_name="blog", cause="no_beat"}', values: 0x10}
      - {series: 'workhorse_schedules_overdue{app_name="blog", cause="failing"}', values: 1x10}
      - {series: 'workhorse_schedules_overdue{app_name="blog", cause="behind"}', values: 0x4 900 900 0x4}
    alert_rule_test:
      - alertname: WorkhorseNoBeat
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, app_name: shop, cause: no_beat}
            exp_annotations: {summary: 'No beat of the app shop runs, and its ticks are overdue.'}
      - alertname: WorkhorseScheduleOverdue
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, app_name: blog, cause: failing}
            exp_annotations:
              summary: Ticks of the app blog are overdue (failing). `celery workhorse doctor` names their schedules.

  - interval: 1m
    input_series:
      - {series: 'workhorse_regression{task="charge", release="b", previous_release="a", figure="failure_rate"}', values: 1x10}
      - {series: 'workhorse_regression{task="cold", release="b", previous_release="a", figure="run_time"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: WorkhorseRegression
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, task: charge, release: b, previous_release: a, figure: failure_rate}
            exp_annotations:
              summary: charge has a worse failure_rate under release b than under a. `celery workhorse doctor` gives the figures.
