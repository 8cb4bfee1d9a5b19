# throttlewatch alerts test rules-test.yaml
rules: rules.yaml
tests:
  two percent on /token pages, and so does half, but once:
    traffic:
      - {policy: token, minutes: [2/100 x5, 50/100 x5]}
    until: 20m
    expect:
      - {rule: token-429-rate, fired_at: 5m, resolved_at: 15m}

  a handful of requests does not:
    traffic:
      - {policy: token, minutes: 5/10 x10}
    until: 20m
    expect: []

  each refusal in a lockdown pages:
    refusals:
      - {at: 1m, count: 2, every: 30s, fields: {policy: lockdown}}
    until: 5m
    expect:
      - {rule: lockdown, fired_at: 1m}
      - {rule: lockdown, fired_at: 1m30s}

  a scanner is seen at the next run of the query:
    refusals:
      - {at: 1m, count: 51, fields: {ip: 203.0.113.7, path: "/page-{n}"}}
    until: 10m
    expect:
      - {rule: scanner, labels: {ip: 203.0.113.7}, fired_at: 5m, resolved_at: never}
