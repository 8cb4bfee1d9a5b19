# Name this file in the settings (`rules: rules.yaml`). It is read again whenever it changes.
rules:
  # Trusted callers of /token should hardly ever be refused.
  token-429-rate:
    extends: sustained-429-rate
    where: {policy: token}
    above: 1%
    min_requests: 100
    runbook: https://wiki.example/runbooks/token
  sustained-429-rate:
    exclude: {policy: token}

  # In a lockdown, every refusal pages.
  lockdown:
    kind: count
    where: {policy: lockdown}
    group_by: client
    above: 0
    window: 1s
    resolve_after: 0
    severity: critical

  # One address trying many paths.
  scanner:
    sql: SELECT ip, uniqExact(path) AS value FROM rejections GROUP BY ip
    above: 50
    window: 10m
    every: 5m
