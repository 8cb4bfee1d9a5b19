"""The limiter as a service, which proxies and applications in any language ask over HTTP."""

PROXIES = ("nginx", "envoy", "caddy", "traefik")
TOKEN_VARIABLE = "THROTTLEWATCH_GATE_TOKEN"
