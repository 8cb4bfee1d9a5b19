# What each shipped rule does and does not raise: throttlewatch alerts test shipped-test.yaml
tests:
  sustained-429-rate takes five adjacent minutes above 25%:
    traffic:
      - {policy: login, minutes: [10/100, 26/100 x5, 24/100, 26/100, 0/100 x5]}
      - {policy: exactly-a-quarter, minutes: [26/100 x4, 25/100, 26/100 x4]}
      - {policy: an-idle-minute, minutes: [9/10 x4, 0/0, 9/10 x4]}
      - {policy: summed, endpoint: /a, minutes: 90/100 x5}
      - {policy: summed, endpoint: /b, minutes: 0/900 x5}
    expect:
      - {rule: sustained-429-rate, labels: {service: shop, policy: login}, fired_at: 6m, resolved_at: 13m}

  log-only-would-breach informs about a policy that is not enforced:
    traffic:
      - {enforced: false, minutes: 30/100 x5}
    refusals:
      - {enforced: false, count: 150}
    expect:
      - {rule: log-only-would-breach, fired_at: 5m, resolved_at: 10m}

  client-throttles takes 101 refusals within an hour, over all services:
    refusals:
      - {count: 100, fields: {client: a-hundred}}
      - {count: 101, every: 36s, fields: {client: just-over-an-hour}}
      - {count: 60, fields: {client: acme}}
      - {at: 30m, count: 41, fields: {client: acme, service: api, policy: token}}
    expect:
      - {rule: client-throttles, labels: {client: acme}, fired_at: 30m40s, resolved_at: 1h5m}

  address-throttles catches rotating client ids, and leaves one loud client to its own alert:
    refusals:
      - {count: 101, fields: {ip: 203.0.113.7, client: "id-{n}"}}
      - {count: 500, fields: {ip: 203.0.113.8, client: acme}}
      - {at: 10m, count: 5, fields: {ip: 203.0.113.8, client: neighbour}}
    expect:
      - {rule: address-throttles, labels: {ip: 203.0.113.7}, fired_at: 1m40s, resolved_at: 1h5m}
      - {rule: client-throttles, labels: {client: acme}}

  a client alert does not hide rotating ids at the same address:
    refusals:
      - {count: 101, fields: {ip: 203.0.113.7, client: acme}}
      - {at: 10m, count: 101, fields: {ip: 203.0.113.7, client: "id-{n}"}}
    expect:
      - {rule: client-throttles, fired_at: 1m40s}
      - {rule: address-throttles, fired_at: 11m40s}

  credential-stuffing takes one address on eleven accounts:
    refusals:
      - {count: 11, every: 1m, fields: {ip: 203.0.113.7, target: "account-{n}"}}
      - {count: 10, fields: {ip: 203.0.113.8, target: "account-{n}"}}
      - {count: 50, fields: {ip: 203.0.113.9, target: forgetful}}
    expect:
      - {rule: credential-stuffing, labels: {ip: 203.0.113.7}, fired_at: 10m, resolved_at: 1h5m}

  account-attack takes eleven addresses on one account:
    refusals:
      - {count: 11, every: 1m, fields: {ip: "198.51.100.{n}", target: admin}}
      - {count: 10, fields: {ip: "198.51.100.{n}", target: shared}}
      - {count: 50, fields: {ip: "192.0.2.{n}"}}
    expect:
      - {rule: account-attack, labels: {target: admin}, fired_at: 10m, resolved_at: 1h5m}
