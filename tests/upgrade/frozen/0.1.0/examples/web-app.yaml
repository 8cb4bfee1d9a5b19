# yaml-language-server: $schema=../docs/schemas/limits.schema.json
# A web application with screens, an API and public forms. The numbers are Pleasanter's defaults.
service: web-app
# Start here. When `throttlewatch advise` shows each limit at twice the measured peak or more, write `enforce`.
mode: log_only
identity: {api_key_header: X-API-Key}
exclude: {paths: [/healthz]}

policies:
  everything: {key: auto, algorithm: token_bucket, limit: 50/second, burst: 100}

  # A policy keyed by user skips anonymous callers.
  general:
    match: {path: /items}
    key: user
    algorithm: token_bucket
    limit: 5/second
    burst: 10
  lists:
    match: {path: /lists}
    key: user
    algorithm: sliding_window
    limit: 30/minute
  admin:
    match: {path: /admin}
    key: user
    algorithm: fixed_window
    limit: 30/minute
  heavy:
    match: {path: /export}
    key: user
    algorithm: concurrency
    limit: 1

  # With no API key, this one counts by address.
  heavy-api:
    match: {path: /api/export}
    key: api_key
    algorithm: concurrency
    limit: 1
  api:
    match: {path: /api}
    key: auto
    algorithm: token_bucket
    limit: 10/second
    burst: 30

  anonymous:
    match: {signed_in: false}
    key: ip
    algorithm: fixed_window
    limit: 60/minute
  public-forms:
    match: {path: /forms}
    key: ip
    algorithm: token_bucket
    limit: 2/second
    burst: 5
