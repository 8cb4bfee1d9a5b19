# The rules that are always in force. A rules file changes one by using its name, or starts from one with `extends`.
# The health rules are in throttlewatch/health/checks.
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

  quota-nearly-used:
    kind: quota
    description: A customer has used most of a quota.
    above: 80%
    severity: info
