//! The Helm chart, the alerts and the dashboard, with the real helm and a real Prometheus.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, cache,
    client::{Dial, Sees},
    cluster::{
        kubelets::WORKSPACE,
        objects::{Pod, Service},
    },
    dns::{self, Dns},
    established::{self, Database},
    host::{self, Host},
    network::plan::Node,
    scenario::pattern::require_words,
    wait,
    watch::Watch,
};
use serde_json::{Value, json};

use crate::{support::*, udp::lab_with};

tests![
    the_chart_installs_what_the_manifests_do,
    the_chart_has_the_monitoring_that_is_asked_for,
    promtool_passes_the_alerts,
    a_real_prometheus_fires_the_alerts_and_answers_the_dashboard,
];

const DASHBOARD: &str = include_str!("../../../deploy/chart/files/dashboard.json");
const NODES: [Node; 2] = [Node::Master1, Node::Master3];

fn template(values: &str) -> Result<String> {
    let helm = cache::helm()?.join("bin/helm");
    Ok(format!("{} template kptrace {WORKSPACE}/deploy/chart --namespace kptrace {values}", helm.display()))
}

/// What a command prints, with its objects and their fields in one order. A chart has no Namespace of its own.
fn normalised(host: &Host, command: &str) -> Result<Vec<String>> {
    let objects = host.sh(&format!(
        "mkdir -p ~/k; {command} > ~/k/all.yaml; echo 'resources: [all.yaml]' > ~/k/kustomization.yaml; kubectl kustomize ~/k"
    ))?;
    Ok(objects.split("---\n").filter(|object| !object.contains("\nkind: Namespace\n")).map(String::from).collect())
}

fn the_chart_installs_what_the_manifests_do() -> Result<()> {
    let (host, kptrace) = (Host::new("laptop")?, kptrace_lab::watch::binary()?);
    for (values, other) in [
        ("", format!("kubectl kustomize {WORKSPACE}/deploy")),
        ("--set stream.enabled=true,metrics.enabled=true", format!("kubectl kustomize {WORKSPACE}/deploy/stream")),
        (
            "--set image.repository=example.com/kptrace,image.tag=7 --namespace tracing",
            format!("{} manifest --image example.com/kptrace:7 --namespace tracing", kptrace.display()),
        ),
    ] {
        let (ours, theirs) = (normalised(&host, &template(values)?)?, normalised(&host, &other)?);
        ensure!(ours.len() == 6 && theirs.len() == 6, "there are {} and {} objects", ours.len(), theirs.len());
        for (ours, theirs) in ours.iter().zip(&theirs) {
            ensure!(ours == theirs, "the chart with `{values}` has\n{ours}\nand `{other}` has\n{theirs}");
        }
    }
    Ok(())
}

fn the_chart_has_the_monitoring_that_is_asked_for() -> Result<()> {
    let host = Host::new("laptop")?;
    let all = "--set metrics.enabled=true,podMonitor.enabled=true,alerts.enabled=true,dashboard.enabled=true";
    let (helm, promtool) = (cache::helm()?.join("bin/helm"), cache::prometheus()?.join("usr/bin/promtool"));
    host.sh(&format!("{} lint --strict {WORKSPACE}/deploy/chart {all}", helm.display()))?;
    let objects = normalised(&host, &template(all)?)?;
    let find =
        |kind: &str| objects.iter().find(|it| it.contains(&format!("\nkind: {kind}\n"))).context(kind.to_owned());
    require_words(find("DaemonSet")?, &["- --summary - --metrics", "name: metrics"])?;
    require_words(find("PodMonitor")?, &["port: metrics", "honorLabels: true", "app.kubernetes.io/component: agent"])?;
    require_words(find("ConfigMap")?, &["kptrace.json", "kptrace_attempts_total"])?;
    fs::write(host.file("rules.yaml"), find("PrometheusRule")?.split_once("\nspec:\n").context("it has no spec")?.1)?;
    require_words(&host.sh(&format!("{} check rules ~/rules.yaml", promtool.display()))?, &["SUCCESS: 13 rules"])?;
    for (values, words) in [("alerts.enabled=true", "need metrics.enabled"), ("streem.enabled=true", "streem")] {
        require_words(&host.sh(&format!("! {} 2>&1", template(&format!("--set {values}"))?))?, &[words])?;
    }
    Ok(())
}

fn promtool_passes_the_alerts() -> Result<()> {
    let promtool = cache::prometheus()?.join("usr/bin/promtool");
    let command = format!("TMPDIR=~ {} test rules {WORKSPACE}/tests/prometheus/alerts.test.yaml", promtool.display());
    require_words(&Host::new("laptop")?.sh(&command)?, &["SUCCESS"])
}

fn query(lab: &Lab, expression: &str) -> Result<Vec<Value>> {
    let request = minreq::get("http://127.0.0.1:9090/api/v1/query").with_param("query", expression);
    // It refuses connections, and then answers 404 and 503, until it has started.
    let response = lab.client().in_network(|| Ok(request.with_timeout(wait::PATIENCE.as_secs()).send().ok()))?;
    let Some(response) = response.filter(|response| ![404, 503].contains(&response.status_code)) else {
        return Ok(Vec::new());
    };
    let answer: Value = serde_json::from_slice(response.as_bytes())?;
    answer["data"]["result"].as_array().cloned().with_context(|| format!("{expression} gave {answer}"))
}

fn wait_for_series(lab: &Lab, expression: &str) -> Result<()> {
    wait::until(expression, || Ok(query(lab, expression)?.first().map(drop)))
}

/// Each fault has its attempts all at once, so their series are new and never rise again.
fn a_real_prometheus_fires_the_alerts_and_answers_the_dashboard() -> Result<()> {
    let mut lab = lab_with(Dns::default(), &NODES)?;
    for (name, serves) in [("good", true), ("bad", false)] {
        lab.apply_pod(Pod { name: name.into(), app: "web".into(), serves, ..Pod::default() })?;
    }
    lab.apply_service(Service {
        name: "web".into(),
        app: "web".into(),
        node_port: 30200,
        cluster_ip: 20,
        ..Service::default()
    })?;
    let database = Database::start(&mut lab, established::NAME, Node::Master1)?;
    lab.node(Node::Master3).sh("iptables -I FORWARD -i eth0 -j REJECT")?;
    lab.node(Node::Master3).set_net_sysctl("ipv4/icmp_ratemask", "0")?;
    let flags = ["--no-hooks", "--failures", "--metrics", ":9469"];
    let _watches = NODES.iter().map(|node| Watch::start(lab.node(*node), &flags)).collect::<Result<Vec<_>>>()?;
    let configuration = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [format!("{WORKSPACE}/deploy/chart/files/alerts.yaml")],
        "scrape_configs": [{"job_name": "kptrace", "static_configs": [{"targets": NODES.map(|node| node.port(9469))}]}],
    });
    fs::write(lab.client().file("prometheus.yaml"), configuration.to_string())?;
    let mut prometheus = host::command(cache::prometheus()?.join("usr/bin/prometheus"))?;
    prometheus.args(["--config.file=/run/lab/prometheus.yaml", "--storage.tsdb.path=/run/lab/tsdb"]);
    let prometheus = lab.client().spawn(prometheus.arg("--web.listen-address=127.0.0.1:9090"))?;

    let ends = database.connect(lab.client(), Node::Master1.port(established::NODE_PORT))?;
    database.host.sh("iptables-nft -I INPUT -p tcp -j DROP")?;
    established::send(&ends.client, 100)?;
    lab.visit_dashboard()?;
    lab.connect(Node::Master3.node_port(), &Sees::Refused)?;
    Dial::udp(Node::Master1.port(dns::NODE_PORT)).expect(lab.client(), &Sees::greeting(dns::POD))?;
    Dial::udp(Node::Master3.port(dns::NODE_PORT)).expect(lab.client(), &Sees::Refused)?;
    let connect = |_| Dial::to(Node::Master1.port(30200)).connect(wait::PATIENCE, wait::PATIENCE).map(drop);
    lab.client().in_network(|| (0..30).try_for_each(connect))?;

    let firing =
        |name: &str, labels: &str| format!(r#"ALERTS{{alertstate="firing", alertname="Kptrace{name}", {labels}}}"#);
    let alerts = [
        firing("ServiceFailing", r#"service="web", cause="target-port-closed""#),
        firing("ServiceFailing", r#"service="db", cause="firewall-drop""#),
        firing("NodeFailing", r#"node="master3", service="kubernetes-dashboard""#),
        firing("NodeFailing", r#"node="master3", service="kube-dns""#),
        firing("EndpointFailing", r#"service="web", endpoint_pod="bad""#),
    ];
    let queries = dashboard_queries()?;
    ensure!(queries.len() > 10, "the dashboard has only {} queries", queries.len());
    alerts.iter().chain(&queries).try_for_each(|it| wait_for_series(&lab, it)).with_context(|| prometheus.log())?;
    let wrong = query(
        &lab,
        r#"ALERTS{node="master1", alertname="KptraceNodeFailing"} or ALERTS{endpoint_pod=~"good|dashboard|dns"}"#,
    )?;
    ensure!(wrong.is_empty(), "these fire too: {wrong:?}");
    Ok(())
}

/// As Grafana would send them with "All" chosen. That of a variable is its selector.
fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let of_panels = items(&dashboard["panels"]).into_iter().flat_map(|panel| items(&panel["targets"]));
    let of_panels = of_panels.filter_map(|target| Some(target["expr"].as_str()?.to_owned()));
    let of_variables = items(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let (selector, label) = variable["query"].as_str()?.strip_prefix("label_values(")?.rsplit_once(", ")?;
        Some(format!("count by ({label} ({selector})"))
    });
    let fill = |query: String| {
        let query = query.replace("$__rate_interval", "1m");
        ["$namespace", "$service", "$instance"].iter().fold(query, |query, variable| query.replace(variable, ".*"))
    };
    Ok(of_panels.chain(of_variables).map(fill).collect())
}
