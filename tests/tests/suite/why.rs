//! `why` as root on the source's own node, with no agent and no container runtime.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Dial,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::{self, Process},
    network::plan::Node,
    scenario::pattern::{self, require_words},
    server::Server,
    wait, watch,
};
use serde_json::{Value, json};

use crate::support::tests;

tests![
    one_bad_pod_of_three_is_found,
    other_traffic_does_not_change_the_verdict,
    a_name_is_resolved_as_the_pod_would,
    a_policy_is_named_with_what_it_lacks,
    faults_of_the_source_and_the_service,
];

pub fn add_pod(lab: &mut Lab, name: &str, app: &str, node: Node) -> Result<()> {
    lab.master1().sh("kubectl get namespace shop > /dev/null 2>&1 || kubectl create namespace shop")?;
    lab.apply_pod(Pod { name: name.into(), namespace: "shop".into(), app: app.into(), node, ..Pod::default() })
}

pub fn add_service(lab: &mut Lab, name: &str, cluster_ip: u8) -> Result<()> {
    let (name, app, namespace) = (name.into(), name.into(), "shop".into());
    lab.apply_service(Service { name, app, namespace, node_port: 0, cluster_ip, ipv6: false, ..Service::default() })?;
    lab.sync()
}

/// The pod front is 10.32.1.2. The Service db is 10.96.0.20:443, with db-1 and db-2 on master1 and db-3 on master2.
fn shop(mode: Mode) -> Result<Lab> {
    let mut lab = Lab::start(mode)?;
    add_pod(&mut lab, "front", "front", Node::Master1)?;
    for (name, node) in [("db-1", Node::Master1), ("db-2", Node::Master1), ("db-3", Node::Master2)] {
        add_pod(&mut lab, name, "db", node)?;
    }
    add_service(&mut lab, "db", 20)?;
    Ok(lab)
}

fn run(lab: &Lab, arguments: &str, status: i32) -> Result<Process> {
    let mut command = watch::kptrace()?;
    let mut process =
        lab.master1().spawn(command.args(["why", "-n", "shop", "-t", "2s"]).args(arguments.split(' ')))?;
    ensure!(process.wait()?.code() == Some(status), "`{arguments}` should exit {status}\n{}", process.log());
    Ok(process)
}

/// Requires these culprits and no other. Returns all the lines.
fn why(lab: &Lab, arguments: &str, status: i32, culprits: Value) -> Result<Value> {
    let text = run(lab, &format!("{arguments} -o json"), status)?.stdout_text();
    let lines: Vec<Value> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let found: Vec<_> = lines.iter().filter(|line| line["type"] == "culprit").cloned().collect();
    ensure!(Some(found.len()) == culprits.as_array().map(Vec::len), "`{arguments}` has other culprits:\n{text}");
    pattern::require(&culprits, &found.into()).with_context(|| format!("`{arguments}`:\n{text}"))?;
    Ok(lines.into())
}

fn pod(name: &str, code: &str) -> Value {
    json!([{"culprit": {"kind": "pod", "pod": {"name": name}}, "cause": {"code": code}}])
}

fn one_bad_pod_of_three_is_found() -> Result<()> {
    let lab = shop(Mode::Nftables)?;
    let said = run(&lab, "pod/front svc/db", 0)?.stdout_text();
    require_words(
        &said,
        &["OK pod front reaches Service shop/db on port 443, and each of its 3 endpoints", "Not seen master2"],
    )?;
    ensure!(said.lines().filter(|line| line.ends_with(" ms")).count() == 4, "not a time for each:\n{said}");

    lab.network.host("db-2")?.sh("iptables -A INPUT -p tcp -j DROP")?;
    let lines = why(&lab, "front db", 2, pod("db-2", "firewall-drop"))?;
    let probe = |name: &str, status: &str| json!({"type": "probe", "is_endpoint": true, "pod": {"name": name}, "status": status});
    let summary =
        json!({"type": "summary", "status": "critical", "nodes": ["master1"], "absent": [{"node": "master2"}]});
    let attempt =
        json!({"type": "attempt", "client_pod": {"name": "front"}, "pod": {"name": "db-2"}, "outcome": "dropped"});
    pattern::require(
        &json!([summary, probe("db-1", "ok"), probe("db-2", "critical"), probe("db-3", "ok"), attempt]),
        &lines,
    )?;
    why(&lab, "node/master1 pod/db-2", 2, pod("db-2", "firewall-drop"))?;
    why(&lab, "node/master1 pod/db-3:8443", 0, json!([])).map(drop)
}

/// The pod's own connections, from a range of ports that no probe gets, are refused all the while.
fn other_traffic_does_not_change_the_verdict() -> Result<()> {
    let lab = shop(Mode::IptablesNft)?;
    lab.master1().sh("iptables -I FORWARD -p tcp --sport 20000:29999 -j REJECT --reject-with tcp-reset")?;
    let (front, is_done, second) = (lab.network.host("front")?, AtomicBool::new(false), Duration::from_secs(1));
    let call = || {
        for source_port in (20000..30000).take_while(|_| !is_done.load(Relaxed)) {
            Dial { to: ([10, 96, 0, 20], 443).into(), source_port, udp: None }.connect(second, second)?;
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let calling = scope.spawn(|| front.in_network(call));
        let lines = why(&lab, "pod/front svc/db", 0, json!([]));
        is_done.store(true, Relaxed);
        calling.join().expect("the caller does not panic")?;
        let lines = lines?;
        let attempts: Vec<_> =
            lines.as_array().into_iter().flatten().filter(|line| line["type"] == "attempt").collect();
        ensure!(attempts.len() == 4 && attempts.iter().all(|it| it["outcome"] == "answered"), "{attempts:?}");
        Ok(())
    })
}

fn a_name_is_resolved_as_the_pod_would() -> Result<()> {
    let lab = shop(Mode::IptablesNft)?;
    let flags = "--no-daemon --conf-file= --no-resolv --no-hosts --local=/#/ --host-record=db.shop.svc.cluster.local,10.96.0.20";
    let mut dns = lab.master1().spawn(host::command("dnsmasq")?.args(flags.split(' ')))?;
    dns.wait_for_stderr("started")?;
    let front = lab.network.host("front")?;
    fs::write(
        front.file("resolv.conf"),
        "search shop.svc.cluster.local svc.cluster.local\nnameserver 10.32.1.1\noptions ndots:5\n",
    )?;
    fs::write(front.file("hosts"), "10.32.1.3 alias\n")?;
    front.sh("mount --bind ~/resolv.conf /etc/resolv.conf; mount --bind ~/hosts /etc/hosts")?;

    let summary = json!([{"summary": "pod front reaches db.shop:443, and each of its 3 endpoints"}]);
    pattern::require(&summary, &why(&lab, "pod/front db.shop:443", 0, json!([]))?)?;
    pattern::require(
        &json!([{"type": "probe", "pod": {"name": "db-1"}}]),
        &why(&lab, "pod/front alias:8443", 0, json!([]))?,
    )?;
    let said = run(&lab, "pod/front kubernetes-dashboard:443", 2)?.stdout_text();
    let unknown = "The DNS server 10.32.1.1 knows no address for kubernetes-dashboard.shop.svc.cluster.local";
    require_words(
        &said,
        &["does not resolve for pod front", unknown, "Did you mean kube-system/kubernetes-dashboard?"],
    )?;
    lab.master1().sh("iptables -I INPUT -p udp --dport 53 -j DROP")?;
    require_words(
        &run(&lab, "pod/front db:443", 2)?.stdout_text(),
        &["db does not resolve", "At fault master1 (firewall-drop)"],
    )
}

fn a_policy_is_named_with_what_it_lacks() -> Result<()> {
    let lab = shop(Mode::IptablesNft)?;
    let from = json!([{"from": [{"podSelector": {"matchLabels": {"app": "api"}}}], "ports": [{"port": 8443}]}]);
    let spec = json!({"podSelector": {"matchLabels": {"app": "db"}}, "ingress": from});
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "only-api"}, "spec": spec});
    fs::write(lab.master1().file("policy.json"), policy.to_string())?;
    lab.master1().sh("kubectl -n shop apply -f ~/policy.json")?;
    let checked = (|| {
        // Nothing enforces it yet.
        why(&lab, "pod/front pod/db-1", 0, json!([]))?;
        lab.master1().sh("iptables -N cali-tw-cali4f2a91c07be
             iptables -A cali-tw-cali4f2a91c07be -m comment --comment 'Drop if no policies passed packet' -j DROP
             iptables -I FORWARD -d 10.32.1.3 -j cali-tw-cali4f2a91c07be")?;
        let words = [
            "[network-policy]",
            "No NetworkPolicy limits the egress of pod front.",
            "NetworkPolicy shop/only-api selects pod db-1, and allows TCP 8443 only from pods with app=api in shop, not from pod shop/front, which has app=front,",
            "Fix In a NetworkPolicy that selects pod db-1, add an ingress rule for TCP 8443 from the pods with app=front",
        ];
        require_words(&run(&lab, "pod/front pod/db-1", 2)?.stdout_text(), &words)
    })();
    // The next lab gets this control plane.
    lab.master1().sh("kubectl -n shop delete -f ~/policy.json").and(checked)
}

fn faults_of_the_source_and_the_service() -> Result<()> {
    let mut lab = shop(Mode::IptablesNft)?;
    let (front, service) = (
        lab.network.host("front")?.clone(),
        |name: &str, code: &str| json!([{"culprit": {"kind": "service", "service": {"name": name}}, "cause": {"code": code}}]),
    );
    add_service(&mut lab, "idle", 21)?;
    add_service(&mut lab, "headless", 0)?;
    why(&lab, "pod/front svc/idle", 2, service("idle", "no-endpoints"))?;
    why(&lab, "pod/front svc/headless", 2, service("headless", "no-endpoints"))?;
    why(&lab, "pod/front svc/db:80", 2, service("db", "wrong-service-port"))?;
    require_words(&run(&lab, "pod/front svc/db:sql", 3)?.stderr_text(), &["svc/db has no TCP port sql; it has 443"])?;
    require_words(&run(&lab, "pod/frnot svc/db", 3)?.stderr_text(), &["Did you mean shop/front?"])?;

    let _sidecar = Server::on_port("sidecar", 15001).start(&front)?;
    front.sh("iptables -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001")?;
    require_words(&run(&lab, "pod/front svc/db", 3)?.stdout_text(), &["took the connection on 127.0.0.1:15001"])?;
    front.sh("iptables -t nat -F; ip route del default")?;
    why(&lab, "pod/front pod/db-3", 2, pod("front", "no-route"))?;
    front.sh("ip route add default via 10.32.1.1")?;

    // One try of the ClusterIP would find an endpoint that is out of date only by chance.
    lab.freeze(Node::Master1)?;
    add_pod(&mut lab, "db-2", "other", Node::Master1)?;
    wait::until("the slice", || {
        Ok((!lab.master1().sh("kubectl -n shop get endpointslices")?.contains("10.32.1.4")).then_some(()))
    })?;
    why(&lab, "pod/front svc/db", 1, json!([{"culprit": {"node": "master1"}, "cause": {"code": "stale-rule"}}]))
        .map(drop)
}
