"""What servers say about themselves, in the same stream as their requests."""

import re

_MESSAGES = (
    r"[IWEF]\d{4} \d\d:\d\d:\d\d\.\d+ +\d+ \S+:\d+\] ",  # Kubernetes controllers
    r"Enable AccessLog for ELB: ",
    r"-{20,}$|NGINX Ingress controller$|  (?:Release|Build|Repository|nginx version): ",
    r"/docker-entrypoint\.sh: |\d\d-[\w-]+\.sh: |nginx: \[\w+\] ",
    r"\[\d{4}-\d\d-\d\d [\d:.]+\]\[\d+\]\[\w+\]\[",  # Envoy
    r"\S+Z\t(?:debug|info|warn|warning|error)\t",  # Istio
    r"(?:\x1b\[\d+m)?\d{4}-\S+ (?:\x1b\[\d+m)?(?:DBG|INF|WRN|ERR)\b|time=\"[^\"]+\" level=",  # Traefik
    r"\[(?:NOTICE|WARNING|ALERT)\] |Proxy \S+ (?:started|stopped)|(?:Backup )?Server \S+ is |backend \S+ has no server",
)
is_server_message = re.compile("|".join(_MESSAGES)).match
