# yaml-language-server: $schema=../docs/schemas/limits.schema.json
# An OAuth authorization server. The numbers are those of Stella Ops Authority.
service: authority
identity: {client_from: [basic, form, query]}
# profile: lockdown

policies:
  token:
    match: {path: /token}
    key: [client, ip]
    algorithm: fixed_window
    limit: 30/minute
  # A caller chooses its client id, and could have a new budget for each.
  token-address:
    match: {path: /token}
    key: ip
    algorithm: fixed_window
    limit: 120/minute
  authorize:
    match: {path: /authorize}
    key: [client, ip]
    algorithm: fixed_window
    limit: 60/minute
    queue: 10
  internal:
    match: {path: /internal}
    key: ip
    algorithm: fixed_window
    limit: 5/minute
    mode: off
  # The handler calls `limiter.hit("lockout", account)`, so this comes after the policies above.
  lockout:
    manual: true
    key: target
    count: failures
    algorithm: sliding_window
    limit: 5/15m
    status: 423

profiles:
  # Pair with an alert rule at 1% refused.
  trusted-cluster:
    policies:
      token: {limit: 60/minute, queue: 5}
  lab:
    policies:
      token: {limit: 10/120s}
  # Pair with an alert rule that pages on each refusal.
  lockdown:
    policies:
      token: {limit: 5/300s}
