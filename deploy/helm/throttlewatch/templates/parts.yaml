{{- $secret := required "set existingSecret to the name of a Secret with the URLs and tokens" .Values.existingSecret }}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository }}
{{- $parts := list "ingest" "alerts" "dashboard" }}
{{- range $service, $_ := .Values.gates }}
{{- $parts = append $parts (printf "gate-%s" $service) }}
{{- end }}
{{- range $part := $parts }}
{{- $name := printf "%s-%s" $.Release.Name $part }}
{{- $isGate := hasPrefix "gate-" $part }}
{{- $values := index $.Values (ternary "gate" $part $isGate) }}
{{- $port := ternary 8431 8429 $isGate }}
{{- $labels := dict "app.kubernetes.io/name" "throttlewatch" "app.kubernetes.io/instance" $.Release.Name "app.kubernetes.io/component" $part | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {{ merge (dict "checksum/settings" ($.Values.settings | toJson | sha256sum)) $.Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $.Values.serviceAccountName | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false  # Their variables could begin with THROTTLEWATCH_.
      terminationGracePeriodSeconds: 60
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $labels }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: {{ $part }}
          image: {{ printf "%s:%s" $repository (toString (default $.Chart.AppVersion $.Values.image.tag)) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          ports:
            - {name: http, containerPort: {{ $port }}}
          {{- $keys := list "CLICKHOUSE" "STATE" "INGEST_TOKEN" "VIEWER_TOKEN" "ADMIN_TOKEN" }}
          {{- if $isGate }}
          {{- $keys = list "INGEST_TOKEN" "GATE_TOKEN" "LIMITS__STORE" }}
          args: [gate, /etc/throttlewatch/{{ $part }}.yaml, --host, 0.0.0.0, --port, "8431"]
          env:
            - {name: THROTTLEWATCH_LIMITS__EVENTS, value: "http://{{ $.Release.Name }}-ingest:8429"}
            - {name: THROTTLEWATCH_LIMITS__OVERRIDES, value: "http://{{ $.Release.Name }}-dashboard:8429"}
            - {name: THROTTLEWATCH_SPOOL_DIR, value: /data/spool}
          {{- else }}
          args: [serve, --only, {{ $part }}, --host, 0.0.0.0, --port, "8429", --config, /etc/throttlewatch/throttlewatch.yaml]
          envFrom:
            - secretRef: {name: {{ $secret | quote }}}
          env:
            - {name: THROTTLEWATCH_DATA, value: /data/throttlewatch}
            - {name: FORWARDED_ALLOW_IPS, value: {{ append $.Values.trustedProxies "127.0.0.1" | join "," | quote }}}
          {{- end }}
            - {name: TMPDIR, value: /tmp}
            {{- /* Named, so that a pod cannot start without one and keep its data to itself. */}}
            {{- range $key := $keys }}
            - name: THROTTLEWATCH_{{ $key }}
              valueFrom:
                secretKeyRef: {name: {{ $secret | quote }}, key: THROTTLEWATCH_{{ $key }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- /* A dashboard that has lost ClickHouse still says so, and still hands out overrides. */}}
            httpGet: {path: {{ or $isGate (eq $part "dashboard") | ternary "/healthz" (printf "/readyz?part=%s" $part) | quote }}, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # Until the Service has stopped sending requests here.
          resources: {{ toJson $values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/throttlewatch, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- range $.Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $.Release.Name }}-{{ ternary "gates" "settings" $isGate }}}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range $.Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: {{ $port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $labels }}
{{- end }}
