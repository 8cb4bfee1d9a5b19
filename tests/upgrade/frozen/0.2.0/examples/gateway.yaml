# yaml-language-server: $schema=../docs/schemas/limits.schema.json
# Behind a gateway that authenticates callers and names them in headers, in the manner of Repose.
service: gateway
trusted_proxies: [10.0.0.0/8]
identity: {user_header: X-PP-User, groups_header: X-PP-Groups}
limits_endpoint: /limits

# A caller falls under the first of these that lists one of the caller's groups, or else under `default`.
groups:
  admin: [admins, operators]
  partner: [partners]

policies:
  whole-service:
    key: global
    algorithm: fixed_window
    limit: 1000/second
    status: 503

  admin-all:
    match: {groups: admin}
    key: user
    algorithm: fixed_window
    limit: 1000/minute

  # Each server has its own counter.
  partner-actions:
    match: {groups: partner, regex: "/servers/([^/]+)/action", methods: [POST, PUT]}
    key: [user, captures]
    algorithm: fixed_window
    limit: 10/hour

  # All servers share one.
  default-actions:
    match: {groups: default, regex: "/servers/([^/]+)/action", methods: [POST, PUT]}
    key: user
    algorithm: fixed_window
    limit: 3/day
    status: 413
  default-search:
    match: {groups: default, regex: /servers, methods: [GET], query: [name, status]}
    key: user
    algorithm: fixed_window
    limit: 2/second
