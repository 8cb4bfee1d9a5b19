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

  credential-stuffing counts failures, half a minute after each, and names the account that fell:
    failures:
      - {count: 11, every: 1m, fields: {ip: 203.0.113.7, target: "account-{n}"}}
      - {count: 10, fields: {ip: 203.0.113.8, target: "other-{n}"}}
    successes:
      - {at: 2m, fields: {ip: 203.0.113.7, target: early}}
      - {at: 20m, count: 3, every: 1m, fields: {ip: 203.0.113.7, target: late}}
      - {at: 20m, fields: {ip: 203.0.113.8, target: unremarkable}}
    expect:
      - {rule: credential-stuffing, labels: {ip: 203.0.113.7}, fired_at: 10m30s, resolved_at: 1h5m30s}
      - {rule: login-after-attack, labels: {ip: 203.0.113.7, target: early}, fired_at: 10m30s}
      - {rule: login-after-attack, labels: {ip: 203.0.113.7, target: late}, fired_at: 20m30s}

  an office that mistypes and then logs in stays quiet, and so does a carrier where most get in:
    failures:
      - {count: 30, fields: {ip: 198.51.100.1, target: "clerk-{n}"}}
      - {at: 5m, count: 20, every: 1m, fields: {ip: 198.51.100.2, target: "forgetful-{n}"}}
    successes:
      - {at: 25s, count: 30, fields: {ip: 198.51.100.1, target: "clerk-{n}"}}
      - {count: 200, every: 10s, fields: {ip: 198.51.100.2, target: "subscriber-{n}"}}
    expect: []

  account-attack counts failures, but not from addresses where the account is known:
    successes:
      - {count: 20, fields: {ip: "192.0.2.{n}", target: nightly-job}}
    failures:
      - {at: 1d, count: 20, fields: {ip: "192.0.2.{n}", target: nightly-job}}
      - {at: 1d, count: 11, fields: {ip: "198.51.100.{n}", target: admin}}
    until: 2d
    expect:
      - {rule: account-attack, labels: {target: admin}, fired_at: 1d40s}

  password-spray takes many accounts from many addresses, and login-after-attack the one that fell:
    failures:
      - {count: 150, fields: {ip: "203.0.113.{n}", target: "first-{n}"}}
      - {at: 150s, count: 150, fields: {ip: "203.0.113.{n}", target: "second-{n}"}}
      - {at: 6m, fields: {ip: 192.0.2.1, target: bystander}}
      - {at: 7m, count: 30, every: 100ms, fields: {ip: 198.51.100.1, target: "clerk-{n}"}}
    successes:
      - {at: 6m, fields: {ip: 203.0.113.7, target: victim}}
      - {at: 6m10s, fields: {ip: 192.0.2.1, target: bystander}}
      - {at: 7m10s, count: 30, every: 100ms, fields: {ip: 198.51.100.1, target: "clerk-{n}"}}
    expect:
      - {rule: password-spray, labels: {service: shop}, fired_at: 2m, resolved_at: 1h10m}
      - {rule: login-after-attack, labels: {ip: 203.0.113.7, target: victim}, fired_at: 6m30s}

  password-spray measures a service against its own earlier days, and allows for a launch:
    successes:
      - {days: 4, count: 200, fields: {service: large, ip: "192.0.2.{n}", target: "user-{n}"}}
      - {days: 4, count: 200, fields: {service: launch, ip: "192.0.2.{n}", target: "user-{n}"}}
      - {at: 3d, count: 1800, every: 100ms, fields: {service: launch, target: "newcomer-{n}"}}
    failures:
      - {at: 5m, days: 4, count: 15, fields: {service: large, ip: "198.51.100.{n}", target: "lost-{n}"}}
      - {at: 5m, days: 4, count: 15, fields: {service: launch, ip: "198.51.100.{n}", target: "lost-{n}"}}
      - {at: 3d10m, count: 30, fields: {service: large, ip: "203.0.113.{n}", target: "first-{n}"}}
      - {at: 3d20m, count: 1, fields: {service: large, ip: 203.0.113.99, target: one-too-many}}
      - {at: 3d10m, count: 150, fields: {service: launch, ip: "203.0.113.{n}", target: "confused-{n}"}}
    until: 4d
    expect:
      - {rule: password-spray, labels: {service: large}, fired_at: 3d21m}

  rejection-surge takes four times the refusals of the same hours on earlier days, and three days to learn them:
    refusals:
      - {at: 9h, days: 5, count: 150, fields: {client: "morning-{n}"}}
      - {at: 2d15h, count: 900, fields: {client: "too-early-{n}"}}
      - {at: 3d8h30m, count: 600, every: 500ms, fields: {client: "exactly-four-times-{n}"}}
      - {at: 3d20h, count: 101, fields: {client: "evening-{n}"}}
      - {at: 4d3h, count: 900, fields: {client: loud}}
    until: 5d
    expect:
      - {rule: rejection-surge, labels: {service: shop}, fired_at: 3d20h2m, resolved_at: 3d20h21m}
      - {rule: client-throttles, labels: {client: loud}}

  rejection-surge allows for traffic that grows as much:
    traffic:
      - {days: 3, minutes: 5/100 x10}
      - {at: 3d, minutes: 100/2000 x10}
    refusals:
      - {days: 3, count: 50, every: 12s, fields: {client: "usual-{n}"}}
      - {at: 3d, count: 1000, every: 600ms, fields: {client: "launch-{n}"}}
    until: 4d
    expect: []

  login-after-attack takes an IPv6 network for one address, and spares those who share an attacker's:
    failures:
      - {at: 3h, count: 40, fields: {ip: "2001:db8::{n}", target: "sprayed-{n}"}}
      - {at: 3h, count: 20, fields: {ip: 192.0.2.1, target: "stuffed-{n}", user_agent: tool}}
    successes:
      - {count: 5, fields: {ip: 192.0.2.1, target: "earlier-{n}", user_agent: phone}}
      - {at: 3h5m, fields: {ip: 192.0.2.1, target: subscriber, user_agent: phone}}
      - {at: 3h5m, fields: {ip: 192.0.2.1, target: stuffed, user_agent: tool}}
      - {at: 3h5m, fields: {ip: "2001:db8::99", target: sprayed}}
    until: 4h
    expect:
      - {rule: credential-stuffing, labels: {ip: 192.0.2.1}}
      - {rule: password-spray}
      - {rule: login-after-attack, labels: {ip: 192.0.2.1, target: stuffed}}
      - {rule: login-after-attack, labels: {ip: "2001:db8::99", target: sprayed}}

  an office stays quiet while most of its staff have yet to get in:
    failures:
      - {count: 20, fields: {ip: 198.51.100.1, target: "slow-{n}"}}
    successes:
      - {at: 10s, count: 7, fields: {ip: 198.51.100.1, target: "quick-{n}"}}
      - {at: 3m, count: 20, fields: {ip: 198.51.100.1, target: "slow-{n}"}}
    expect: []

  during a spray, login-after-attack takes one failure on a stranger's account, but no slip with one's own name:
    failures:
      - {count: 100, fields: {ip: "203.0.113.{n}", target: "sprayed-{n}"}}
      - {at: 5m, fields: {ip: 192.0.2.1, target: mraia@example.com}}
      - {at: 5m10s, fields: {ip: 192.0.2.1, target: maria@example.com}}
      - {at: 9m40s, fields: {ip: 192.0.2.2, target: old-name}}
      - {at: 12m, fields: {ip: 192.0.2.3, target: stranger}}
    successes:
      - {at: 10m, fields: {ip: 192.0.2.1, target: maria@example.com}}
      - {at: 10m, fields: {ip: 192.0.2.2, target: renamed}}
      - {at: 10m, fields: {ip: 192.0.2.3, target: first-guess}}
      - {at: 10m, fields: {ip: 203.0.113.7, target: second-guess}}
    expect:
      - {rule: password-spray}
      - {rule: login-after-attack, labels: {ip: 203.0.113.7, target: second-guess}, fired_at: 10m30s}
      - {rule: login-after-attack, labels: {ip: 192.0.2.3, target: first-guess}, fired_at: 15m30s}

  at a carrier, login-after-attack spares a browser that is new there, and an account that is known there:
    failures:
      - {at: 3h, count: 40, fields: {ip: 192.0.2.1, target: "stuffed-{n}", user_agent: common}}
    successes:
      - {count: 5, fields: {ip: 192.0.2.1, target: "earlier-{n}", user_agent: common}}
      - {fields: {ip: 192.0.2.1, target: regular, user_agent: common}}
      - {at: 3h5m, fields: {ip: 192.0.2.1, target: regular, user_agent: common}}
      - {at: 3h5m, fields: {ip: 192.0.2.1, target: subscriber, user_agent: rare}}
      - {at: 3h5m, fields: {ip: 192.0.2.1, target: victim, user_agent: common}}
    until: 4h
    expect:
      - {rule: credential-stuffing}
      - {rule: login-after-attack, labels: {ip: 192.0.2.1, target: victim}}

  a client that keeps being refused has its takeovers named, but only if it fails on many accounts:
    refusals:
      - {count: 101, every: 100ms, fields: {ip: "2001:db8::1", client: network}}
      - {count: 101, every: 100ms, fields: {ip: 192.0.2.1, client: office}}
    failures:
      - {at: 1m, count: 40, fields: {ip: "2001:db8::{n}", client: network, target: "sprayed-{n}"}}
      - {at: 1m, count: 10, fields: {ip: 192.0.2.1, client: office, target: "clerk-{n}"}}
    successes:
      - {at: 5m, fields: {ip: "2001:db8::99", client: network, target: victim}}
      - {at: 5m, fields: {ip: 192.0.2.1, client: office, target: manager}}
    expect:
      - {rule: client-throttles, labels: {client: network}}
      - {rule: client-throttles, labels: {client: office}}
      - {rule: login-after-attack, labels: {ip: "2001:db8::99", target: victim}, fired_at: 5m30s}

  quota-nearly-used fires above 80%, and once in each month:
    usage:
      - {used: 80, limit: 100, customer: level}
      - {at: 29d, days: 4, used: 81, limit: 100}
    until: 34d
    expect:
      - {rule: quota-nearly-used, labels: {customer: acme, policy: quota, service: shop}, fired_at: 30d}
      - {rule: quota-nearly-used, labels: {customer: acme, policy: quota, service: shop}, fired_at: 32d}
