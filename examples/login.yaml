# yaml-language-server: $schema=../docs/schemas/limits.schema.json
# A login form: attempts are limited by address, and failures by account.
service: login
networks:
  office: [198.51.100.0/24]

policies:
  login-address:
    match: {path: /login, methods: [POST]}
    key: ip
    algorithm: sliding_window
    limit: 20/minute
    networks: {office: 200/minute}
  # The handler calls `limiter.hit("account", name)` before it checks the password, and `refund()` if that was right.
  account:
    manual: true
    key: target
    count: failures
    algorithm: sliding_window
    limit: 5/15m
