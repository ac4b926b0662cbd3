# For `promtool test rules`. A sample is a minute, and `_` is a series that does not exist yet.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - name: A Service's first failures fire, though its series is new and never rises again
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="dropped", cause="no-endpoints"}', values: _x10 3+0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: KptraceServiceFailing}
      - eval_time: 10m
        alertname: KptraceServiceFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, service: web, cause: no-endpoints}
            exp_annotations:
              summary: 'Connections to shop/web fail with no-endpoints: 3 in five minutes.'
              command: kptrace watch --all-nodes --failures --service shop/web
      - {eval_time: 16m, alertname: KptraceServiceFailing}

  - name: So do those of a kptrace that has just started
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: _x10 590+0x10}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="dropped", cause="no-endpoints"}', values: _x10 3+0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: KptraceServiceFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, service: web, cause: no-endpoints}
            exp_annotations:
              summary: 'Connections to shop/web fail with no-endpoints: 3 in five minutes.'
              command: kptrace watch --all-nodes --failures --service shop/web

  - name: Old failures do not, when Prometheus first sees them
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: _x10 -9000+0x10}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="dropped", cause="no-endpoints"}', values: _x10 500+0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: KptraceServiceFailing}
      - {eval_time: 16m, alertname: KptraceServiceFailing}

  - name: Nor do a few among many, or a port of no Service
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="answered", cause=""}', values: 0+1000x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="dropped", cause="no-reply"}', values: 0+2x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="", outcome="dropped", cause="no-listener"}', values: 0+900x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: KptraceServiceFailing}
      - {eval_time: 12m, alertname: KptraceNodeFailing}

  - name: A name cannot add to a command
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="x;$(id)", outcome="dropped", cause="no-reply"}', values: 0+1x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: KptraceServiceFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, service: 'x;$(id)', cause: no-reply}
            exp_annotations:
              summary: 'Connections to shop/x___id_ fail with no-reply: 5 in five minutes.'
              command: kptrace watch --all-nodes --failures --service shop/x___id_

  - name: One node fails where its twin works
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_start_time_seconds{job="k", instance="b", node="master2"}', values: -9000+0x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="dropped", cause="firewall-drop"}', values: 0+5x20}
      - {series: 'kptrace_attempts_total{job="k", instance="b", namespace="shop", service="web", outcome="answered", cause=""}', values: 0+500x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: KptraceNodeFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, service: web, node: master1}
            exp_annotations:
              summary: 'Most connections to shop/web fail on master1, while another node serves it.'
              command: kptrace watch --all-nodes --failures --service shop/web

  - name: No node is blamed where all fail, or where the twin is idle
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_start_time_seconds{job="k", instance="b", node="master2"}', values: -9000+0x20}
      - {series: 'kptrace_start_time_seconds{job="k", instance="c", node="master3"}', values: -9000+0x20}
      - {series: 'kptrace_attempts_total{job="k", instance="a", namespace="shop", service="web", outcome="dropped", cause="no-endpoints"}', values: 0+5x20}
      - {series: 'kptrace_attempts_total{job="k", instance="b", namespace="shop", service="web", outcome="dropped", cause="no-endpoints"}', values: 0+5x20}
      - {series: 'kptrace_attempts_total{job="k", instance="c", namespace="shop", service="web", outcome="answered", cause=""}', values: 70+0x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: KptraceNodeFailing}

  - name: One endpoint fails where another works
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.1.2:80", endpoint_pod="web-1", result="worked"}', values: 0+9x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.1.2:80", endpoint_pod="web-1", result="failed"}', values: 0+0x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.2.2:80", endpoint_pod="web-2", result="worked"}', values: 0+0x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.2.2:80", endpoint_pod="web-2", result="failed"}', values: 0+9x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: KptraceEndpointFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, service: web, address: '10.32.2.2:80', endpoint_pod: web-2}
            exp_annotations:
              summary: 'Most connections to 10.32.2.2:80 web-2 fail, while another endpoint of shop/web works.'
              command: kptrace watch --all-nodes --summary --duration 1m --service shop/web

  - name: No endpoint is blamed where all fail
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.1.2:80", endpoint_pod="web-1", result="worked"}', values: 9+0x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.1.2:80", endpoint_pod="web-1", result="failed"}', values: 0+9x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.2.2:80", endpoint_pod="web-2", result="worked"}', values: 0+0x20}
      - {series: 'kptrace_endpoint_attempts_total{job="k", instance="a", namespace="shop", service="web", address="10.32.2.2:80", endpoint_pod="web-2", result="failed"}', values: 0+9x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: KptraceEndpointFailing}

  - name: kptrace's own troubles
    interval: 1m
    input_series:
      - {series: 'kptrace_start_time_seconds{job="k", instance="a", node="master1"}', values: -9000+0x20}
      - {series: 'kptrace_lost_total{job="k", instance="a", kind="syns"}', values: 0+0x10 70+0x10}
      - {series: 'kptrace_api_lost{job="k", instance="a"}', values: 0 1+0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: KptraceLosingEvidence}
      - {eval_time: 9m, alertname: KptraceApiLost}
      - eval_time: 12m
        alertname: KptraceLosingEvidence
        exp_alerts:
          - exp_labels: {severity: info, node: master1, kind: syns}
            exp_annotations:
              summary: 'kptrace on master1 has lost 70 syns in five minutes, so its counts may be too low.'
              command: kptrace watch --node master1 --summary --duration 30s
      - eval_time: 12m
        alertname: KptraceApiLost
        exp_alerts:
          - exp_labels: {severity: info, node: master1, job: k, instance: a}
            exp_annotations:
              summary: 'kptrace on master1 cannot use the API server, so its Services may be out of date.'
              command: kptrace doctor --node master1
