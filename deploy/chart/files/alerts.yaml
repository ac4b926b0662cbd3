groups:
  - name: kptrace
    rules:
      # A Service's series begins with its first attempt of a kind, which increase() would miss. Such a series counts
      # from zero if its kptrace was already scraped five minutes ago, or has started since.
      - record: kptrace:counted_from_zero
        expr: kptrace_start_time_seconds offset 5m or kptrace_start_time_seconds > time() - 300
      - record: kptrace:attempts:increase5m
        labels: {kind: tcp}
        expr: |
          sum by (node, namespace, service, cause) (
            (
              kptrace_attempts_total - kptrace_attempts_total offset 5m >= 0
              or kptrace_attempts_total and on (job, instance) kptrace:counted_from_zero
              or increase(kptrace_attempts_total[5m])
            ) * on (job, instance) group_left (node) kptrace_start_time_seconds ^ 0
          )
      - record: kptrace:attempts:increase5m
        labels: {kind: udp}
        expr: |
          sum by (node, namespace, service, cause) (
            (
              kptrace_udp_flows_total - kptrace_udp_flows_total offset 5m >= 0
              or kptrace_udp_flows_total and on (job, instance) kptrace:counted_from_zero
              or increase(kptrace_udp_flows_total[5m])
            ) * on (job, instance) group_left (node) kptrace_start_time_seconds ^ 0
          )
      - record: kptrace:attempts:increase5m
        labels: {kind: established}
        expr: |
          sum by (node, namespace, service, cause) (
            (
              kptrace_established_failures_total - kptrace_established_failures_total offset 5m >= 0
              or kptrace_established_failures_total and on (job, instance) kptrace:counted_from_zero
              or increase(kptrace_established_failures_total[5m])
            ) * on (job, instance) group_left (node) kptrace_start_time_seconds ^ 0
          )
      - record: kptrace:endpoint_attempts:increase5m
        expr: |
          sum by (namespace, service, address, endpoint_pod, result) (
            (
              kptrace_endpoint_attempts_total - kptrace_endpoint_attempts_total offset 5m >= 0
              or kptrace_endpoint_attempts_total and on (job, instance) kptrace:counted_from_zero
              or increase(kptrace_endpoint_attempts_total[5m])
            ) * on (job, instance) group_left (node) kptrace_start_time_seconds ^ 0
          )
      - record: kptrace:lost:increase5m
        expr: |
          sum by (node, kind) (
            (
              kptrace_lost_total - kptrace_lost_total offset 5m >= 0
              or kptrace_lost_total and on (job, instance) kptrace:counted_from_zero
              or increase(kptrace_lost_total[5m])
            ) * on (job, instance) group_left (node) kptrace_start_time_seconds ^ 0
          )
      - record: kptrace:node_failures:ratio5m
        expr: |
          sum by (node, namespace, service) (kptrace:attempts:increase5m{service!~"|_other", cause!=""} or kptrace:attempts:increase5m * 0)
          / (sum by (node, namespace, service) (kptrace:attempts:increase5m{service!~"|_other", kind!="established"}) > 0)
      - record: kptrace:endpoint_failures:ratio5m
        expr: |
          sum without (result) (kptrace:endpoint_attempts:increase5m{service!="_other", result="failed"})
          / (sum without (result) (kptrace:endpoint_attempts:increase5m) > 0)

      # Names may come from a rule's comment, so a command keeps only the characters that Kubernetes allows in them.
      - alert: KptraceServiceFailing
        expr: |
          sum by (namespace, service, cause) (kptrace:attempts:increase5m{service!~"|_other", cause!=""}) > 0
          unless on (namespace, service)
            sum by (namespace, service) (kptrace:attempts:increase5m{cause!=""})
            < 0.05 * sum by (namespace, service) (kptrace:attempts:increase5m{kind!="established"})
        labels: {severity: warning}
        annotations:
          summary: 'Connections to {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.namespace }}/{{ reReplaceAll "[^a-z0-9.-]" "_" $labels.service }} fail with {{ $labels.cause }}: {{ printf "%.0f" $value }} in five minutes.'
          command: 'kptrace watch --all-nodes --failures --service {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.namespace }}/{{ reReplaceAll "[^a-z0-9.-]" "_" $labels.service }}'
      - alert: KptraceNodeFailing
        expr: kptrace:node_failures:ratio5m > 0.5 and on (namespace, service) kptrace:node_failures:ratio5m < 0.05
        labels: {severity: warning}
        annotations:
          summary: 'Most connections to {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.namespace }}/{{ reReplaceAll "[^a-z0-9.-]" "_" $labels.service }} fail on {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.node }}, while another node serves it.'
          command: 'kptrace watch --all-nodes --failures --service {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.namespace }}/{{ reReplaceAll "[^a-z0-9.-]" "_" $labels.service }}'
      - alert: KptraceEndpointFailing
        expr: kptrace:endpoint_failures:ratio5m > 0.5 and on (namespace, service) kptrace:endpoint_failures:ratio5m < 0.05
        labels: {severity: warning}
        annotations:
          summary: 'Most connections to {{ $labels.address }} {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.endpoint_pod }} fail, while another endpoint of {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.namespace }}/{{ reReplaceAll "[^a-z0-9.-]" "_" $labels.service }} works.'
          command: 'kptrace watch --all-nodes --summary --duration 1m --service {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.namespace }}/{{ reReplaceAll "[^a-z0-9.-]" "_" $labels.service }}'
      - alert: KptraceLosingEvidence
        expr: kptrace:lost:increase5m{kind!="skipped_tracepoints"} > 0
        labels: {severity: info}
        annotations:
          summary: 'kptrace on {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.node }} has lost {{ printf "%.0f" $value }} {{ $labels.kind }} in five minutes, so its counts may be too low.'
          command: 'kptrace watch --node {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.node }} --summary --duration 30s'
      - alert: KptraceApiLost
        expr: kptrace_api_lost * on (job, instance) group_left (node) kptrace_start_time_seconds ^ 0 == 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: 'kptrace on {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.node }} cannot use the API server, so its Services may be out of date.'
          command: 'kptrace doctor --node {{ reReplaceAll "[^a-z0-9.-]" "_" $labels.node }}'
