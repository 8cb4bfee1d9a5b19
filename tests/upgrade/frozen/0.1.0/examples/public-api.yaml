# yaml-language-server: $schema=../docs/schemas/limits.schema.json
# An API with no accounts. The numbers are those of DOMINUS.
# Each has an override, such as THROTTLEWATCH_LIMITS__POLICIES__PUBLIC__LIMIT=60/minute.
service: public-api

policies:
  public:
    match: {path: /public}
    key: ip
    limit: 30/minute
  per-domain:
    match: {path: "/public/score/{domain}"}
    key: [ip, domain]
    limit: 5/minute
  writes:
    match: {path: /public, methods: [POST]}
    key: ip
    limit: 10/minute
    max_body: 1000
