//! A check, for any proxy mode, that two nodes' parts of an attempt are joined, in both IP families.

use std::{fs, net::SocketAddr};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Lab,
    client::Sees,
    cluster::Mode,
    network::plan::{DASHBOARD, NODE_PORT, Node},
    scenario::pattern,
    watch::{self, Output, RECORDING, Watch},
};

const OTHER: &str = "/run/lab/other.kpt";

/// In each family, one connection through master1 is answered, and one is dropped on the pod's node.
pub fn are_whole_and_counted_once(mode: Mode) -> Result<()> {
    let lab = Lab::start(mode)?;
    let (master1, master2) = (lab.master1(), lab.node(Node::Master2));
    let arguments = ["--service", "kube-system/kubernetes-dashboard", "--write", RECORDING];
    let watches = [Watch::start(master1, &arguments)?, Watch::start(master2, &arguments)?];
    let (hops, mut expected) = (json!([{"node": "master1"}, {"node": "master2"}]), Vec::new());
    let mut connect = |sees: Sees, cause: Value| {
        Node::Master1.addresses().both().into_iter().try_for_each(|ip| {
            let port = lab.connect(SocketAddr::new(ip, NODE_PORT), &sees)?.source_port;
            expected.push(json!({"client": {"port": port}, "destination": {"ip": ip}, "hops": hops, "cause": cause}));
            anyhow::Ok(())
        })
    };
    connect(Sees::greeting(DASHBOARD), Value::Null)?;
    master2.sh("for iptables in iptables ip6tables; do $iptables -I FORWARD -p tcp --syn -j DROP; done")?;
    let culprit = json!({"kind": "node", "node": "master2"});
    connect(Sees::Timeout, json!({"code": "firewall-drop", "culprit": culprit}))?;
    let has_all = |output: &Output| {
        ensure!(output.attempts().len() == expected.len(), "expected {} attempts", expected.len());
        Ok(())
    };
    watches.into_iter().try_for_each(|watch| watch.conclude(has_all).map(drop))?;

    fs::copy(master2.file("watch.kpt"), master1.file("other.kpt"))?;
    let output = Output::of(&watch::replay(master1, &[OTHER, RECORDING, "--output", "json"])?)?;
    has_all(&output)?;
    let attempts: Value = output.attempts().into_iter().cloned().collect();
    expected.iter().try_for_each(|attempt| pattern::require(&json!([attempt]), &attempts))?;
    let end = |node: &str, attempts: u8, failures: u8| json!([{"event": "end", "node": node, "attempts": attempts, "failures": failures}]);
    let counts =
        [json!([{"event": "culprit", "culprit": culprit, "attempts": 2}]), end("master1", 4, 2), end("master2", 0, 0)];
    let records = Value::from(output.records);
    counts.iter().try_for_each(|count| pattern::require(count, &records))
}
