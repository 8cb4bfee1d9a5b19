image:
  # Build it from the project's Dockerfile, and push it to a registry of your own.
  repository: ""
  tag: ""  # The chart's appVersion by default
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of a Secret, whose keys become environment variables. It must have THROTTLEWATCH_CLICKHOUSE,
# THROTTLEWATCH_STATE and the three tokens. Put THROTTLEWATCH_KAFKA and any other secret setting there too.
existingSecret: ""

# The settings file, without its secrets.
settings: {}

# What stands under `rules:` in a rules file. An edit takes effect with no restart.
rules: {}

# The addresses or networks of your ingress controller, whose X-Forwarded-For and X-Forwarded-Proto are believed.
trustedProxies: []

# A gate for each name, with the text of its policy file: --set-file gates.shop=limits.yaml. An edit takes effect with no
# restart. The Secret must then have THROTTLEWATCH_GATE_TOKEN, and THROTTLEWATCH_LIMITS__STORE with the URL of Redis.
gates: {}

gate:
  replicas: 2
  resources: {requests: {cpu: 250m, memory: 128Mi}, limits: {memory: 1Gi}}
ingest:
  replicas: 2
  resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 2Gi}}
alerts:
  replicas: 2
  resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
dashboard:
  replicas: 2
  resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}

serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []

# For files that the settings name, such as those of `geoip` or a certificate authority.
extraVolumes: []
extraVolumeMounts: []
