# The rules that are always in force. A rules file changes one by using its name, or starts from one with `extends`.
rules:
  sustained-429-rate:
    kind: ratio
    description: A policy keeps refusing a large share of its requests.
    group_by: [service, policy]
    above: 25%
    window: 5m
    severity: critical

  client-throttles:
    kind: count
    description: One client keeps being refused.
    group_by: [client]
    above: 100
    window: 1h

  address-throttles:
    kind: count
    description: One address keeps being refused under client ids that stay below their own alert.
    group_by: [ip]
    above: 100
    window: 1h
    unless: client-throttles

  credential-stuffing:
    kind: count
    description: One address fails or is refused on many accounts.
    of: [refusals, failures]
    forgive: true
    group_by: [ip]
    distinct: target
    above: 10
    window: 1h
    severity: critical

  account-attack:
    kind: count
    description: Many addresses fail or are refused on one account.
    of: [refusals, failures]
    forgive: true
    group_by: [target]
    distinct: ip
    above: 10
    window: 1h
    severity: critical

  password-spray:
    kind: surge
    description: Many addresses fail on many accounts, each too little to be noticed alone.
    of: failures
    forgive: true
    group_by: [service]
    distinct: target
    above: 30
    factor: 3
    window: 1h
    min_history: 0
    scale_with_traffic: true
    unless: [credential-stuffing, client-throttles]
    severity: critical

  login-after-attack:
    kind: takeover
    description: An address that takes part in an attack has logged in, so it probably has this account's password.
    after: [credential-stuffing, password-spray, client-throttles]  # The last can stand in for a spray.
    window: 1h
    severity: critical

  rejection-surge:
    kind: surge
    description: A service refuses far more than in the same hours of earlier days, and no one client stands out.
    group_by: [service]
    exclude: {key_kind: target}  # Locked accounts have their own rules.
    above: 100
    factor: 4
    window: 15m
    scale_with_traffic: true
    unless: client-throttles

  log-only-would-breach:
    extends: sustained-429-rate
    description: A log-only policy would keep refusing a large share of its requests if it were enforced.
    enforced: false
    severity: info

  ingest-stalled:
    kind: health
    description: Events do not reach the store, so breaches go unseen. They wait in their spools, or in Kafka.
    window: 30s
    resolve_after: 30s
    severity: critical

  disk-filling:
    kind: health
    description: A disk is running out of room. When the one that holds events is full, no more are stored.
    window: 30s

  clock-skew:
    kind: health
    description: A clock is wrong, so events are judged late, or not stored at all.
    window: 0

  dead-letters:
    kind: health
    description: Lines that cannot be read are set aside, so counts may be too low.
    window: 0
    resolve_after: 15m

  posts-refused:
    kind: health
    description: A sender's events are turned away, so its breaches go unseen. They wait in its spool.
    window: 1m
    resolve_after: 1m

  intake-unprobed:
    kind: health
    description: An intake cannot be probed, so a stall in it may be noticed late, or be taken for silent sources.
    window: 2m
    severity: info

  source-silent:
    kind: health
    description: A service stopped sending without saying goodbye, so its breaches may go unseen.
    window: 30s
    resolve_after: 0

  ingest-lag:
    kind: health
    description: Events are stored long after they happen, so alerts come late.
    window: 2m

  events-dropped:
    kind: health
    description: Events were lost on the way, so counts are too low.
    window: 0
    resolve_after: 15m

  limiter-degraded:
    kind: health
    description: A limiter cannot reach its shared store, so each host or process counts by itself.
    window: 30s

  limit-multiplied:
    kind: health
    description: A service's hosts or workers count apart, so each of them admits the whole limit.
    window: 10m  # Longer than old and new hosts overlap in a deployment.

  limiter-misconfigured:
    kind: health
    description: A limiter cannot tell callers apart, so it refuses the innocent or limits nobody.
    window: 30s

  rule-failing:
    kind: health
    description: A rule cannot be evaluated. Its alerts neither fire nor resolve until it can.
    window: 30s
    resolve_after: 1m
    severity: critical

  receiver-failing:
    kind: health
    description: A receiver does not take its notifications.
    window: 2m
    resolve_after: 1m

  clickhouse-unreachable:
    kind: health
    description: ClickHouse does not answer. No alert fires or resolves until it does.
    window: 30s
    resolve_after: 1m
    severity: critical
