{{- $watches := or .Values.stream.enabled .Values.metrics.enabled .Values.recorder.enabled }}
# Whoever may exec into these pods is root on the nodes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kptrace
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kptrace
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 34%
  template:
    metadata:
      labels: *labels
      annotations:
        # The runtimes' default profiles hide the node's processes. The field appArmorProfile needs Kubernetes 1.30.
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
    spec:
      serviceAccountName: kptrace
      # The node is the network namespace that kptrace runs in.
      hostNetwork: true
      # Pods' namespaces and sockets' owners are found in /proc.
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- range $field := list "nodeSelector" "tolerations" "priorityClassName" "imagePullSecrets" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if .Values.recorder.enabled }}
      volumes:
        - name: recordings
          hostPath:
            path: {{ .Values.recorder.directory | quote }}
            type: DirectoryOrCreate
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
          command: [kptrace]
          {{- if not $watches }}
          args: [agent]
          {{- else }}
          # It runs for weeks, so it adds nothing to netfilter.
          args:
            - watch
            - --no-hooks
            {{- if .Values.stream.enabled }}
            - --output
            - {{ .Values.stream.output }}
            {{- if .Values.stream.failuresOnly }}
            - --failures
            {{- end }}
            {{- else }}
            - --summary
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics
            - "[$(NODE_IP)]:{{ .Values.metrics.port }}"
            {{- end }}
            {{- if .Values.recorder.enabled }}
            - --write=/recordings/flight.kpt.zst
            - --keep=failures
            - {{ print "--rotate=" .Values.recorder.size | quote }}
            {{- end }}
            {{- range .Values.watchFlags }}
            - {{ toString . | quote }}
            {{- end }}
          {{- end }}
          {{- if .Values.metrics.enabled }}
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- end }}
          {{- if .Values.recorder.enabled }}
          volumeMounts:
            - name: recordings
              mountPath: /recordings
          {{- end }}
          {{- $requests := ternary (dict "cpu" "50m" "memory" "128Mi") (dict "cpu" "1m" "memory" "16Mi") $watches }}
          resources: {{ .Values.resources | default (dict "requests" $requests "limits" (dict "memory" "512Mi")) | toJson }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - BPF # Loads the probes,
                - PERFMON # and lets them read kernel memory.
                - NET_ADMIN # Attaches to netfilter, and reads and traces rules.
                - NET_RAW # Reads legacy iptables.
                - SYS_ADMIN # Enters a pod's network namespace to list its sockets, or to connect from there.
                - SYS_PTRACE # Finds that namespace, and a socket's process,
                - DAC_READ_SEARCH # whichever user runs it.
                - SYSLOG # Names the kernel function that dropped a packet.
                - SYS_RESOURCE # Raises the limit on locked memory, for the probes before Linux 5.11.
            seccompProfile:
              type: RuntimeDefault
            seLinuxOptions:
              type: spc_t
