//! Faults of a node, a pod, a Service and the network. Each must be named once, and nothing else with it.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    client::{Dial, Sees},
    cluster::{
        Mode,
        kubelets::{KubeletLab, server_pod_spec},
    },
    network::plan::{DASHBOARD, Node, POD_PORT},
    scenario::pattern,
    wait,
    watch::{self, Output, RECORDING},
};
use serde_json::{Value, json};

use crate::{chart, operator::*};

const WEB: &str = "web";
const WEB_PORT: u16 = 30200;
const CRITICAL: i32 = 2;

pub fn in_iptables_mode() -> Result<()> {
    let steps: [Step; 8] = [
        ("deploying", |lab| deploy(lab, install_agents)),
        ("a pod and a Service", a_dead_pod_and_an_empty_service_are_two_culprits),
        ("the switch", a_switch_that_drops_the_overlay_is_the_way_to_one_node),
        ("nat flushed", |lab| flushed_rules_are_missing(lab, "iptables-save > ~/rules; iptables -t nat -F")),
        ("a client with fewer rights", a_node_that_knows_no_services_is_tried_by_its_twins),
        ("FORWARD flushed", a_node_that_fails_the_others_is_named_alone),
        ("a rollout", stale_rules_differ_in_their_endpoints),
        ("no kubelet", a_node_without_a_kubelet_is_tried_by_its_twins),
    ];
    walk(Mode::IptablesNft, &steps)
}

pub fn in_nftables_mode() -> Result<()> {
    let steps: [Step; 5] = [
        ("deploying with helm", |lab| deploy(lab, chart::install)),
        ("changing the chart's values", chart::the_agents_stream_count_and_record),
        ("agents that come and go", a_node_that_joins_and_an_agent_that_ends_are_traced),
        ("the ruleset flushed", |lab| flushed_rules_are_missing(lab, "nft flush ruleset")),
        ("looking at that node", each_command_looks_at_the_node),
    ];
    walk(Mode::Nftables, &steps)
}

/// web has a pod on every node. edge has the policy Local, and its pod on master2.
fn deploy(lab: &mut KubeletLab, install: fn(&mut KubeletLab) -> Result<()>) -> Result<()> {
    let mut pod = server_pod_spec(WEB, &[])?;
    pod["terminationGracePeriodSeconds"] = 1.into();
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    let labels = json!({"app": WEB});
    let spec = json!({
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": 3}},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    });
    let service = |namespace: &str, name: &str, app: &str, node_port: u16, policy: &str| {
        let ports = json!([{"port": 443, "targetPort": POD_PORT, "nodePort": node_port}]);
        let spec =
            json!({"type": "NodePort", "selector": {"app": app}, "ports": ports, "externalTrafficPolicy": policy});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
    };
    let objects = [
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": WEB}, "spec": spec}),
        service("default", WEB, WEB, WEB_PORT, "Cluster"),
        service("kube-system", "edge", DASHBOARD, 30021, "Local"),
    ];
    fs::write(lab.client().file("web.json"), objects.map(|object| object.to_string()).join("\n"))?;
    lab.kubectl(&format!("apply -f ~/web.json; kubectl expose service web --name inner --target-port {POD_PORT}"))?;
    install(lab)?;
    bind_roles(lab)?;
    wait_for_web(lab, &Node::ALL)?;
    require_words(&run(lab, "tracer", &["check", "-A"], 0)?.stdout_text(), &["3 TCP NodePorts checked on 3 nodes"])?;
    let inner = run(lab, "tracer", &["check", "-A", "--service", "default/inner"], 0)?;
    require_words(&inner.stdout_text(), &["443 default/inner ok 3 of 3"])
}

/// Returns its pods' addresses, once each of `nodes` has rules for all of them.
fn wait_for_web(lab: &mut KubeletLab, nodes: &[Node]) -> Result<Vec<String>> {
    lab.kubectl("rollout status daemonset web --timeout 60s")?;
    let listed = lab.kubectl("get pods --selector app=web -o 'jsonpath={..podIP}'")?;
    let addresses: Vec<_> = listed.split_whitespace().map(|ip| format!("{ip}:{POD_PORT}")).collect();
    ensure!(addresses.len() == Node::ALL.len(), "web has the pods {listed}");
    for node in nodes {
        lab.proxies.get_mut(node).context("no kube-proxy")?.wait_for_rules(&addresses)?;
        Dial::to(node.port(WEB_PORT)).wait_for(lab.client(), &Sees::greeting(WEB))?;
    }
    Ok(addresses)
}

fn freeze(lab: &mut KubeletLab, node: Node) -> Result<()> {
    lab.proxies.get_mut(&node).context("no kube-proxy")?.freeze()
}

/// Requires these culprits, in this order, and no other. Returns all the lines.
fn check(lab: &KubeletLab, culprits: Value) -> Result<Value> {
    let text = run(lab, "tracer", &["check", "-A", "--timeout", "2s", "--output", "json"], CRITICAL)?.stdout_text();
    let lines: Vec<Value> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let found: Value = lines.iter().filter(|line| line["type"] == "culprit").cloned().collect();
    let count = |list: &Value| list.as_array().map(Vec::len);
    ensure!(count(&found) == count(&culprits), "expected {culprits}, and found {found:#}");
    pattern::require(&culprits, &found).with_context(|| format!("{found:#}"))?;
    Ok(lines.into())
}

fn node(name: &str, code: impl Into<Value>) -> Value {
    json!({"culprit": {"kind": "node", "node": name}, "status": "critical", "cause": code.into()})
}

fn a_dead_pod_and_an_empty_service_are_two_culprits(lab: &mut KubeletLab) -> Result<()> {
    let in_pod = |rule: &str| format!("nsenter --net --target $(pgrep -f '^/lab serve {WEB}') iptables {rule}");
    let name =
        lab.kubectl("get pods --field-selector spec.nodeName=master2 -o 'jsonpath={.items[0].metadata.name}'")?;
    lab.kubectl(
        "create deployment idle --image none --replicas 0; kubectl expose deployment idle --type NodePort --port 80",
    )?;
    lab.proxies.values_mut().try_for_each(|proxy| proxy.wait_for_rules(&["default/idle has no endpoints".into()]))?;
    lab.node(Node::Master2).sh(&in_pod("-A INPUT -j DROP"))?;
    let service =
        json!({"culprit": {"kind": "service", "service": {"name": "idle"}}, "cause": {"code": "no-endpoints"}});
    let pod = json!({"kind": "pod", "pod": {"name": name.trim()}, "node": "master2"});
    check(lab, json!([service, {"culprit": pod, "cause": {"code": "firewall-drop"}, "ports": [WEB_PORT]}]))?;
    lab.node(Node::Master2).sh(&in_pod("-F INPUT"))?;
    lab.kubectl("delete service idle")?;
    let is_gone = |node: &Node| lab.node(*node).sh("iptables-save").map(|rules| !rules.contains("default/idle"));
    Node::ALL.iter().try_for_each(|node| wait::until("its rules to go", || Ok(is_gone(node)?.then_some(()))))
}

fn a_switch_that_drops_the_overlay_is_the_way_to_one_node(lab: &mut KubeletLab) -> Result<()> {
    let lan = lab.network.host("lan")?;
    lan.set_net_sysctl("bridge/bridge-nf-call-iptables", "1")?;
    lan.sh("iptables -I FORWARD -d 192.168.50.12 -p udp --dport 8472 -j DROP")?;
    let way = json!({"kind": "way", "from": null, "to": "master2", "is_both_ways": false});
    let lines = check(lab, json!([{"culprit": way, "cause": {"code": "lost-in-transit"}}]))?;
    require_words(&pattern::text(&lines[1]["fix"]), &["Let UDP 8472 pass from every node to master2."])?;
    lan.sh("iptables -F FORWARD")?;
    lan.set_net_sysctl("bridge/bridge-nf-call-iptables", "0")
}

/// The node's agent can then no longer reach the API server's ClusterIP.
fn flushed_rules_are_missing(lab: &mut KubeletLab, flush: &str) -> Result<()> {
    freeze(lab, Node::Master1)?;
    lab.node(Node::Master1).sh(flush)?;
    let lines = check(lab, json!([node("master1", json!({"code": "rules-missing"}))]))?;
    let on_master1 =
        |port: u16, status: &str| json!({"type": "check", "node": "master1", "port": port, "status": status});
    let expected = json!([on_master1(30021, "ok"), on_master1(WEB_PORT, "critical"), on_master1(30465, "critical")]);
    pattern::require(&expected, &lines)
}

/// master1's nat table is still empty.
fn a_node_that_knows_no_services_is_tried_by_its_twins(lab: &mut KubeletLab) -> Result<()> {
    let may_list = "auth can-i list services --as tracer --as-group tracers || true";
    lab.kubectl(r#"patch clusterrole kptrace-user --type json -p '[{"op": "remove", "path": "/rules/0"}]'"#)?;
    lab.wait_for("the role to shrink", may_list, |said| said.starts_with("no"))?;
    check(lab, json!([node("master1", Value::Null)]))?;
    install_agents(lab)?;
    lab.wait_for("the role to be whole", may_list, |said| said.starts_with("yes"))
}

fn a_node_that_fails_the_others_is_named_alone(lab: &mut KubeletLab) -> Result<()> {
    lab.node(Node::Master1).sh("iptables-restore < ~/rules; iptables -P FORWARD DROP; iptables -F FORWARD")?;
    let text = run(lab, "tracer", &["check", "-A", "--timeout", "2s"], CRITICAL)?.stdout_text();
    let headline = "NODEPORTS CRITICAL - at fault: master1 (firewall-drop); 2 of 3 TCP NodePorts failing |";
    ensure!(text.starts_with(headline) && text.matches("\nFix ").count() == 1, "not master1 alone:\n{text}");
    require_words(&text, &["2 other nodes fail through it", "On master1: Restore the jump"])?;
    lab.node(Node::Master1).sh("iptables-restore < ~/rules")?;
    lab.proxies.get_mut(&Node::Master1).context("no kube-proxy")?.thaw()
}

fn stale_rules_differ_in_their_endpoints(lab: &mut KubeletLab) -> Result<()> {
    let old = wait_for_web(lab, &Node::ALL)?;
    freeze(lab, Node::Master3)?;
    lab.kubectl("rollout restart daemonset web")?;
    let new = wait_for_web(lab, &[Node::Master1, Node::Master2])?;
    let lines = check(lab, json!([node("master3", json!({"code": "stale-rule"}))]))?;
    let sorted = |mut addresses: Vec<String>| {
        addresses.sort();
        addresses
    };
    let differs = json!([{"only_on_failing": sorted(old), "only_on_working": sorted(new)}]);
    pattern::require(&json!([{"type": "difference", "failing": {"node": "master3"}, "differs": differs}]), &lines)?;
    lab.proxies.get_mut(&Node::Master3).context("no kube-proxy")?.thaw()?;
    wait_for_web(lab, &Node::ALL).map(drop)
}

fn a_node_without_a_kubelet_is_tried_by_its_twins(lab: &mut KubeletLab) -> Result<()> {
    freeze(lab, Node::Master1)?;
    lab.kill_kubelet(Node::Master1)?;
    lab.node(Node::Master1).sh("iptables -P FORWARD DROP; iptables -F FORWARD")?;
    let lines = check(lab, json!([node("master1", Value::Null)]))?;
    let edge = json!({"type": "check", "node": "master1", "port": 30021, "status": "ok"});
    pattern::require(&json!([{"absent": [{"node": "master1", "problem": "down"}]}, edge]), &lines)
}

fn a_node_that_joins_and_an_agent_that_ends_are_traced(lab: &mut KubeletLab) -> Result<()> {
    let saved = "kubectl get node master3 -o json | grep -v '\"resourceVersion\"' > ~/master3.json";
    lab.client().sh(&format!("{saved}; kubectl delete node master3"))?;
    lab.kubectl("-n kptrace delete pods --field-selector spec.nodeName=master3 --force")?;
    let mut watch = watch_all(lab, &["--port", "30465", "--write", RECORDING])?;
    lab.kubectl("create -f ~/master3.json")?;
    lab.node(Node::Master2).sh("kill -9 $(pgrep -f '^kptrace agent [{]')")?;
    let expected = [json!({"event": "start", "node": "master3"}), json!({"event": "node-back", "node": "master2"})];
    wait::within(wait::PATIENCE * 3, "both agents", || {
        let records = Value::from(watch.output()?.records);
        Ok(expected.iter().all(|status| pattern::require(&json!([status]), &records).is_ok()).then_some(()))
    })
    .with_context(|| watch.process.log())?;
    let port = Dial::to(Node::Master3.node_port()).expect(lab.client(), &Sees::greeting(DASHBOARD))?.source_port;
    let joined = json!({"outcome": "answered", "hops": [{"node": "master3"}, {"node": "master2"}]});
    watch.wait_until(attempt_from(port, &joined))?;
    let output = watch.conclude(|output: &Output| output.only_attempt().map(drop))?;
    output.require_schema()?;
    output.require_same_replay(lab.client())?;
    wait_for_web(lab, &Node::ALL).map(drop)
}

fn each_command_looks_at_the_node(lab: &mut KubeletLab) -> Result<()> {
    let watch = watch_all(lab, &[])?;
    let port = Dial::to(Node::Master1.node_port()).expect(lab.client(), &Sees::Refused)?.source_port;
    let cause = json!({"code": "rules-missing", "culprit": {"kind": "node", "node": "master1"}});
    let output = watch.conclude(attempt_from(port, &json!({"cause": cause, "service": {"source": "api"}})))?;
    pattern::require(&json!({"cause": cause, "attempts": 1}), output.status("culprit").context("no culprit")?)?;

    symlink(watch::binary()?, lab.client().file("bin/kubectl-kptrace"))?;
    let explained = lab.client().sh("KUBECONFIG=~/tracer kubectl kptrace explain --port 30465")?;
    ensure!(explained.starts_with("On master1\nWOULD FAIL"), "master1 does not come first:\n{explained}");
    require_words(&explained, &["[rules-missing", "On master2 WOULD PASS", "On master3 WOULD PASS"])?;
    let ports = run(lab, "tracer", &["ports", "30465", "--node", "master1", "--output", "json"], 0)?.stdout_text();
    pattern::require(
        &json!({"node": "master1", "notes": [{"code": "rules-missing"}]}),
        &serde_json::from_str(&ports)?,
    )?;
    let doctor = run(lab, "tracer", &["doctor", "--node", "master1,master2"], 0)?.stdout_text();
    require_words(&doctor, &["On master1", "(through the client)", "knows this node as master2"])
}
