service: shop
trusted_proxies: [127.0.0.1]   # the visitors state their addresses in X-Forwarded-For
exclude: {paths: [/healthz]}
policies:
  everyone: {algorithm: token_bucket, limit: 10/second, burst: 40, key: auto}
  login:
    match: {path: /login, methods: [POST]}
    key: ip
    algorithm: fixed_window
    limit: 10/minute
  account:
    match: {path: /login, methods: [POST]}
    key: target
    count: failures
    algorithm: sliding_window
    limit: 5/15m
  api:
    match: {path: /api}
    key: client
    algorithm: sliding_window
    limit: 60/minute
  monthly:
    match: {path: /api}
    key: client
    limit: 1800/month
    plans: {pro: 50000/month, enterprise: unlimited}
  feeds:
    match: {path: /feeds}
    key: client
    algorithm: sliding_window
    limit: 60/minute   # the demo lowers this one
  products:
    match: {path: /products}
    key: ip
    algorithm: sliding_window
    limit: 40/minute
  search:
    match: {path: /search}
    key: auto
    algorithm: sliding_window
    limit: 20/minute
    mode: log_only
