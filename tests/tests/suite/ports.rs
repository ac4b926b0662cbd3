//! `kptrace ports`: each role and each finding, several to a lab.

use std::{fs, net::UdpSocket, process::Command};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options,
    cluster::{
        Mode,
        objects::{Pod, Service},
        proxy::Settings,
    },
    host::{self, Host},
    network::plan::Node,
    scenario::pattern,
    server::Server,
    watch,
};
use serde_json::{Value, json};

use crate::support::*;

tests![in_iptables_mode, in_nftables_mode, old_kube_proxy_with_legacy_tables];

/// A hostPort on the dashboard's NodePort, as the portmap plugin writes it.
pub const HOST_PORT: &str = "
iptables -t nat -N CNI-HOSTPORT-DNAT
iptables -t nat -N CNI-DN-1
iptables -t nat -A CNI-DN-1 -p tcp --dport 30465 -j DNAT --to-destination 10.32.1.2:8443
iptables -t nat -A CNI-HOSTPORT-DNAT -p tcp -m multiport --dports 30465 -j CNI-DN-1
iptables -t nat -I PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT";

/// A UDP Service whose `port` is the dashboard's NodePort. It has no endpoints.
const UDP_SERVICE: &str = r#"echo '{"apiVersion": "v1", "kind": "Service",
"metadata": {"name": "dns", "labels": {"kptrace-lab": "true"}}, "spec": {"type": "NodePort", "clusterIP": "10.96.0.53",
"ports": [{"protocol": "UDP", "port": 30465, "nodePort": 30053}]}}' | kubectl create --validate=false -f -"#;

/// What a command that ends by itself has left.
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn as_root(host: &Host, args: &str) -> Result<Self> {
        Self::of(host, watch::kptrace()?.args(args.split(' ')))
    }

    pub fn as_nobody(host: &Host, args: &str) -> Result<Self> {
        // The checkout may be closed to other users.
        if !host.file("bin/kptrace").exists() {
            fs::copy(watch::binary()?, host.file("bin/kptrace"))?;
        }
        let nobody = ["--reuid=65534", "--regid=65534", "--clear-groups", "kptrace"];
        Self::of(host, host::command("setpriv")?.args(nobody).args(args.split(' ')))
    }

    fn of(host: &Host, command: &mut Command) -> Result<Self> {
        let mut process = host.spawn(command)?;
        Ok(Self { status: process.wait()?.code(), stdout: process.stdout_text(), stderr: process.stderr_text() })
    }

    pub fn lines(&self) -> Result<Vec<Value>> {
        Ok(self.stdout.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    /// Requires the status, and JSON lines that match `lines` in their order.
    pub fn require(self, status: i32, lines: Value) -> Result<Self> {
        let story = || format!("status {:?}\n{}\n{}", self.status, self.stdout, self.stderr);
        ensure!(self.status == Some(status), "expected status {status}, found {}", story());
        pattern::require(&lines, &self.lines()?.into()).with_context(story)?;
        Ok(self)
    }

    fn require_no_findings(self) -> Result<()> {
        ensure!(self.lines()?.iter().all(|line| line["notes"] == json!([])), "a false finding in {}", self.stdout);
        Ok(())
    }
}

fn ports(lab: &Lab, args: &str, lines: Value) -> Result<Run> {
    Run::as_root(lab.master1(), format!("ports --output json {args}").trim())?.require(0, lines)
}

fn finding(port: u16, code: &str) -> Value {
    json!({"port": port, "kind": "node-port", "notes": [{"code": code}]})
}

fn service(name: &str, number: u8) -> Service {
    Service { name: name.into(), node_port: 30000 + u16::from(number), cluster_ip: number, ..Service::default() }
}

/// Shows the roles on a healthy node, then what goes wrong once kube-proxy stops.
fn roles_and_drift(mode: Mode) -> Result<Lab> {
    let mut lab = Lab::start(mode)?;
    lab.master1().sh(UDP_SERVICE)?;
    lab.apply_service(Service { local: true, load_balancer: Some([192, 0, 2, 1].into()), ..service("edge", 21) })?;
    lab.sync()?;
    let udp = lab.master1().in_network(|| Ok(UdpSocket::bind("0.0.0.0:5353")?))?;
    let proxy = json!({"process": "kube-proxy"});
    let served = if mode == Mode::Nftables { json!([]) } else { json!(["10.32.1.1"]) };
    let dashboard = json!({
        "protocol": "tcp", "port": 30465, "kind": "node-port", "listener": null, "families": ["ipv4", "ipv6"],
        "service": {"namespace": "kube-system", "name": "kubernetes-dashboard"}, "addresses": served,
        "target_port": 8443, "endpoints": [{"ip": "10.32.2.2", "port": 8443}],
    });
    let dns = json!({"protocol": "udp", "port": 30053, "kind": "node-port", "serving": [{"handling": "no-endpoints"}]});
    let all = json!([
        {"protocol": "udp", "port": 5353, "kind": "listener", "families": ["ipv4"]},
        {"port": 10249, "kind": "kube-proxy-metrics", "listener": proxy, "addresses": ["127.0.0.1"]},
        {"port": 10256, "kind": "kube-proxy-health", "addresses": ["::"], "families": ["ipv4", "ipv6"]},
        dashboard,
        {"kind": "outgoing", "listener": proxy, "target": {"port": 6443}},
    ]);
    let run = ports(&lab, "", all)?
        .require(0, json!([{"port": 30021, "serving": [{"handling": "no-local-endpoints"}]}, dns]))?;
    ensure!(run.stdout.contains("10.32.1.1") != (mode == Mode::Nftables), "the wrong addresses in {}", run.stdout);
    let health_check = json!([{"kind": "health-check-node-port", "service": {"name": "edge"}, "listener": proxy}]);
    run.require(0, health_check)?.require_no_findings()?;
    drop(udp);
    let unrelated = json!({"protocol": "udp", "port": 30465, "kind": "service-port", "service": {"name": "dns"}});
    for source in ["", " --no-api"] {
        let roles = json!([{"port": 443, "kind": "service-port"}, {"port": 8443, "kind": "target-port"}, dns, dashboard, unrelated]);
        ports(&lab, &format!("443 8443 30053 30465{source}"), roles)?.require_no_findings()?;
    }

    lab.freeze(Node::Master1)?;
    lab.master1().sh("kubectl delete service dns")?;
    lab.apply_service(service("late", 22))?;
    lab.apply_pod(Pod { name: "successor".into(), node: Node::Master1, ..Pod::default() })?;
    lab.apply_pod(Pod { ready: false, ..Pod::default() })?;
    ports(
        &lab,
        "",
        json!([finding(30022, "rules-missing"), finding(30053, "stale-rule"), finding(30465, "stale-rule")]),
    )?;
    Ok(lab)
}

fn in_nftables_mode() -> Result<()> {
    roles_and_drift(Mode::Nftables).map(drop)
}

fn in_iptables_mode() -> Result<()> {
    let lab = roles_and_drift(Mode::IptablesNft)?;
    let node = lab.master1();
    let unprivileged =
        json!([{"kind": "kube-proxy-health", "listener": null}, {"port": 30465, "serving": [{"handling": "unknown"}]}]);
    let run = Run::as_nobody(node, "ports --output json")?.require(0, unprivileged)?;
    ensure!(run.stderr.contains("needs root"), "what is missing goes unsaid: {}", run.stderr);
    run.require_no_findings()?;

    let _squatter = Server::on_port("odd\x1b[2J", 30465).start(node)?;
    fs::write(node.file("docker.save"), include_str!("../../rules/docker.save"))?;
    node.sh(&format!(
        "iptables-restore --noflush ~/docker.save; iptables-legacy -A FORWARD -s 198.51.100.0/24 -j DROP{HOST_PORT}"
    ))?;
    node.set_net_sysctl("ipv4/ip_local_port_range", "1024 65535")?;
    let notes =
        ["listener-bypassed", "port-shared", "ephemeral-overlap", "two-rule-sets"].map(|code| json!({"code": code}));
    let run = ports(
        &lab,
        "8080 30465",
        json!([
            {"port": 8080, "kind": "host-port", "target": {"ip": "172.17.0.2", "port": 80}},
            {"port": 30465, "kind": "node-port", "notes": notes},
            {"port": 30465, "kind": "host-port", "target": {"ip": "10.32.1.2"}},
            {"port": 30465, "kind": "listener", "listener": {"process": "odd\x1b[2J"}},
        ]),
    )?;
    ensure!(
        run.stdout.contains("published by Docker") && run.stdout.contains("hostPort"),
        "no owners in {}",
        run.stdout
    );
    let table = Run::as_root(node, "ports")?.stdout;
    ensure!(table.contains("odd") && !table.contains('\x1b'), "the process's name is not plain text in {table:?}");
    node.sh(table.lines().find(|line| line.contains("sysctl -w")).context("no sysctl line")?)?;

    node.sh("kubectl delete node master1 --wait=false")?;
    let run = ports(&lab, "", json!([finding(30465, "wrong-cluster")]))?;
    let is_wrong = ["ephemeral-overlap", "stale-rule", "rules-missing"].iter().any(|code| run.stdout.contains(code));
    ensure!(!is_wrong, "the sysctl line did not help, or another cluster's Services were used: {}", run.stdout);
    Ok(())
}

/// It is here, and not among `check`'s tests, so that one lab serves both.
fn old_kube_proxy_with_legacy_tables() -> Result<()> {
    let kube_proxy = [(Node::Master1, Settings { old: true, ..Settings::default() })].into();
    let mut lab = Lab::with(&Options { mode: Mode::IptablesLegacy, kube_proxy })?;
    let reserved =
        json!([{"kind": "node-port", "listener": {"process": "kube-proxy"}, "notes": [{"code": "listener-bypassed"}]}]);
    let run = ports(&lab, "30465", reserved)?;
    ensure!(run.lines()?.len() == 1 && run.stdout.contains("reserve"), "not one reserved NodePort: {}", run.stdout);
    Run::as_root(lab.master1(), "check --output json")?.require(0, json!([{"port": 30465, "status": "ok"}]))?;
    Run::as_nobody(lab.master1(), "check --local-only --output json")?.require(0, json!([{"port": 30465}]))?;

    lab.freeze(Node::Master1)?;
    lab.master1().sh("iptables -t nat -F PREROUTING; iptables -t nat -F OUTPUT")?;
    ports(&lab, "30465", json!([finding(30465, "rules-missing")]))?;
    let taken = json!([{"port": 30465, "status": "critical", "cause": {"code": "port-taken"}}]);
    Run::as_root(lab.master1(), "check --output json")?.require(2, taken.clone())?;
    Run::as_nobody(lab.master1(), "check --local-only --output json")?.require(2, taken).map(drop)
}
