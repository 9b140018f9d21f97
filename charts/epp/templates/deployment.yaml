{{- if not .Values.externalPicker }}
{{- $name := include "epp.name" . }}
{{- $sidecar := eq .Values.gateway.mode "sidecar" }}
{{- $files := include "epp.configFiles" . }}
{{- $pause := include "epp.stopPause" . }}
apiVersion: apps/v1
kind: Deployment
{{ include "epp.metadata" (list . $name) }}
spec:
  {{- if not (include "epp.autoscales" .) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      {{- /* Under election no new pod is ready until the old leader has gone, so the rollout must not wait for one. */}}
      maxUnavailable: {{ .Values.leaderElection | ternary "100%" 0 }}
  selector:
    matchLabels:
      {{- include "epp.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "epp.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $readOnce := empty .Values.watchConfig | ternary $files (include "epp.startupFiles" .) }}
        checksum/config: {{ list $readOnce .Values.pluginFiles .Values.state.valkey.password | toJson | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: epp
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $pause (include "epp.drainWindow" .) .Values.drainSeconds 5 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field, $value := dict "imagePullSecrets" .Values.image.pullSecrets | merge (pick .Values "priorityClassName" "nodeSelector" "tolerations" "affinity") }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "epp.selector" . | nindent 14 }}
      {{- if $sidecar }}
      initContainers:
        # As a sidecar container, Envoy gets no SIGTERM until the picker has stopped.
        - name: envoy
          restartPolicy: Always
          image: {{ .Values.sidecar.image | quote }}
          args:
            - --config-path
            - /etc/epp/config/envoy.yaml
            - --concurrency
            - {{ .Values.sidecar.concurrency | quote }}
            - --disable-hot-restart
          ports:
            - {name: http, containerPort: {{ .Values.sidecar.port }}}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          resources:
            {{- toYaml .Values.sidecar.resources | nindent 12 }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/epp/config, readOnly: true}
      {{- end }}
      containers:
        - name: epp
          {{- $tag := .Values.image.tag | default .Chart.AppVersion }}
          image: {{ printf "%s:%s" .Values.image.repository (kindIs "string" $tag | ternary $tag (toJson $tag)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "epp.args" . | trim | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if .Values.pluginFiles }}
            - {name: PYTHONPATH, value: "/etc/epp/plugins:/plugins"}
            {{- end }}
            {{- if include "epp.sharesState" . }}
            - name: EPP_STATE_URL
              valueFrom:
                secretKeyRef: {name: {{ .Values.state.urlSecret | default (print $name "-valkey") | quote }}, key: url}
            {{- end }}
            {{- if eq .Values.gateway.mode "ai-gateway" }}
            - name: EPP_REPLICA_KEY
              valueFrom:
                secretKeyRef: {name: {{ $name }}-replica-key, key: key}
            {{- end }}
            {{- if (.Values.kvEvents).enabled }}
            - name: EPP_TAG_SECRET
              valueFrom:
                secretKeyRef: {name: {{ $name }}-replica-key, key: tags}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: ext-proc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
            {{- if include "epp.listensForEvents" . }}
            - {name: kv-events, containerPort: {{ include "epp.eventsPort" . }}}
            {{- end }}
          startupProbe:
            grpc: {port: 9003, service: liveness}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
            {{- if include "epp.sharesState" . }}
            # Gives a new replica time to read what the others know before it takes requests.
            successThreshold: 3
            {{- end }}
          {{- if $sidecar }}
          lifecycle:
            preStop:
              exec:
                command: [python, /etc/epp/config/drain_envoy.py, "9901", {{ quote $pause }}, {{ quote .Values.drainSeconds }}]
          {{- else if not .Values.leaderElection }}
          {{- /* A leader must not pause: it would keep the lease after the gateway had stopped calling it. */}}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $pause }}}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          {{- $volumes := dict }}
          {{- if $files }}{{ $_ := set $volumes "config" (dict "configMap" (dict "name" $name)) }}{{ end }}
          {{- if .Values.pluginFiles }}{{ $_ := set $volumes "plugins" (dict "configMap" (dict "name" (print $name "-plugins"))) }}{{ end }}
          {{- with .Values.tls.secretName }}{{ $_ := set $volumes "tls" (dict "secret" (dict "secretName" .)) }}{{ end }}
          {{- with .Values.state.tlsSecret }}{{ $_ := set $volumes "state-tls" (dict "secret" (dict "secretName" .)) }}{{ end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range $volume, $_ := $volumes }}
            - {name: {{ $volume }}, mountPath: /etc/epp/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- range $volume, $source := $volumes }}
        - name: {{ $volume }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if and .Values.podDisruptionBudget.enabled (not .Values.leaderElection) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "epp.metadata" (list . $name) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "epp.selector" . | nindent 6 }}
{{- end }}
{{- end }}
