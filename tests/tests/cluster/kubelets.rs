//! deploy/ as shipped, used by someone with the documented roles and no other privilege.

use std::os::unix::fs::symlink;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    client::{Dial, Sees},
    cluster::{
        Mode,
        kubelets::{IMAGE, KubeletLab, WORKSPACE},
    },
    network::plan::{DASHBOARD, Node},
    scenario::pattern,
    wait,
    watch::{self, Output, READY, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::json;

use crate::{machine, operator::*, soak};

const BLOCK: &str = "-p udp --dport 8472 -j DROP";

const STEPS: [Step; 9] = [
    ("without the DaemonSet", the_command_that_installs_it_is_printed),
    ("installing", install),
    ("following attempts", attempts_are_followed_across_nodes),
    ("one node", one_node_is_traced_through_kubectl),
    ("a healthy cluster that rolls", |lab| soak::run(lab, watch_all)),
    ("killing the client", no_agent_outlives_its_client),
    ("the silent master", the_silent_master_differs_from_its_twins),
    ("streaming", the_variant_streams_to_the_pod_log),
    ("a dead kubelet", a_node_that_is_down_is_named),
];

pub fn test() -> Result<()> {
    let before = machine::state()?;
    let walked = walk(Mode::IptablesNft, &STEPS);
    let after = machine::state()?;
    ensure!(after == before, "the machine has changed\n--- before\n{before}--- after\n{after}");
    walked
}

fn connect(lab: &KubeletLab, sees: &Sees) -> Result<u16> {
    Ok(Dial::to(Node::Master1.node_port()).expect(lab.client(), sees)?.source_port)
}

/// What shows that a node is being traced: an agent with a request, a BPF link, or the trace table.
fn tracing(lab: &KubeletLab, node: Node) -> Result<String> {
    lab.node(node).sh("pgrep -af 'kptrace agent [{]' || true
         for pid in $(pgrep -x kptrace); do ls -l /proc/$pid/fd | grep -m 1 'bpf.link' || true; done
         nft list tables | grep kptrace || true")
}

fn wait_until_untraced(lab: &KubeletLab) -> Result<()> {
    // Well short of the 30 s after which an agent gives up on a silent client.
    Node::ALL.iter().try_for_each(|node| {
        let limit = wait::PATIENCE / 2;
        wait::within(limit, &format!("tracing to end on {node}"), || Ok(tracing(lab, *node)?.is_empty().then_some(())))
    })
}

fn the_command_that_installs_it_is_printed(lab: &mut KubeletLab) -> Result<()> {
    let said = run(lab, "kubeconfig", &["check", "--all-nodes"], 3)?.stdout_text();
    let command = said.trim_end().rsplit_once(": ").context("no command")?.1.replace("IMAGE", IMAGE);
    symlink(watch::binary()?, lab.client().file("bin/kptrace"))?;
    require_words(&lab.client().sh(&format!("cd; {command} --dry-run=client"))?, &["daemonset.apps/kptrace created"])
}

fn install(lab: &mut KubeletLab) -> Result<()> {
    let listening = |lab: &KubeletLab| {
        Node::ALL.iter().map(|node| lab.node(*node).sh("ss -Hlntup | grep kptrace || true")).collect::<Result<String>>()
    };
    install_agents(lab)?;
    ensure!(listening(lab)?.is_empty(), "an agent has a port: {}", listening(lab)?);
    for node in Node::ALL {
        ensure!(tracing(lab, node)?.is_empty(), "{node} is traced unasked");
    }
    require_words(&run(lab, "tracer", &["watch", "--all-nodes"], 1)?.stderr_text(), &["forbidden", "kptrace-user"])?;
    bind_roles(lab)
}

fn attempts_are_followed_across_nodes(lab: &mut KubeletLab) -> Result<()> {
    let mut watch = watch_all(lab, &["--write", RECORDING])?;
    let hops = json!([{"node": "master1"}, {"node": "master2"}]);
    let answered = json!({"outcome": "answered", "cause": null, "hops": hops, "listener": {"process": DASHBOARD}});
    watch.wait_until(attempt_from(connect(lab, &Sees::greeting(DASHBOARD))?, &answered))?;

    let (master2, lan) = (lab.node(Node::Master2), lab.network.host("lan")?);
    master2.sh(&format!("iptables -I INPUT {BLOCK}"))?;
    let summary = "master1 translated it and sent it by VXLAN; master2 dropped it in INPUT, rule 1.";
    let cause = json!({"code": "firewall-drop", "certainty": "observed", "node": "master2", "summary": summary});
    let rule = json!({"chain": "INPUT", "position": 1, "text": "-A INPUT -p udp -m udp --dport 8472 -j DROP"});
    watch.wait_until(attempt_from(
        connect(lab, &Sees::Timeout)?,
        &json!({"outcome": "dropped", "cause": cause, "rule": rule}),
    ))?;
    master2.sh("iptables -D INPUT 1")?;

    lan.set_net_sysctl("bridge/bridge-nf-call-iptables", "1")?;
    lan.sh(&format!("iptables -I FORWARD {BLOCK}"))?;
    let lost = "It left master1 and never reached master2: look at what lies between them for UDP 8472.";
    let cause = json!({"code": "lost-in-transit", "certainty": "observed", "summary": lost});
    let output = watch.conclude(attempt_from(connect(lab, &Sees::Timeout)?, &json!({"cause": cause})))?;
    lan.sh("iptables -F FORWARD")?;
    lan.set_net_sysctl("bridge/bridge-nf-call-iptables", "0")?;

    ensure!(output.attempts().len() == 3, "expected three attempts: {:?}", output.attempts());
    output.require_schema()?;
    output.require_same_replay(lab.client())?;
    let text = watch::replay(lab.client(), &[RECORDING, "--output", "text"])?.stdout_text();
    require_words(&text, &["[master1 → master2]", "master2 INPUT", summary, lost])
}

fn one_node_is_traced_through_kubectl(lab: &mut KubeletLab) -> Result<()> {
    symlink(watch::binary()?, lab.client().file("bin/kubectl-kptrace"))?;
    let arguments = ["kptrace", "watch", "--node", "master1", "--port", "30465", "--count", "1", "--output", "json"];
    wait_until_untraced(lab)?;
    let mut process = lab.client().spawn(as_user("tracer", "kubectl")?.args(arguments))?;
    process.wait_for_stderr(READY)?;
    ensure!(tracing(lab, Node::Master2)?.is_empty(), "master2 is traced unasked");
    let port = connect(lab, &Sees::greeting(DASHBOARD))?;
    Watch { process }.finish(attempt_from(port, &json!({"node": "master1", "outcome": "answered", "hops": null})))?;
    require_words(
        &run(lab, "tracer", &["watch", "--node", "master9"], 1)?.stderr_text(),
        &["no node master9", "master3"],
    )
}

fn no_agent_outlives_its_client(lab: &mut KubeletLab) -> Result<()> {
    for (arguments, has_table) in [(&[][..], false), (&["--trace-rules"], true)] {
        let mut watch = watch_all(lab, arguments)?;
        for node in Node::ALL {
            let signs = tracing(lab, node)?;
            require_words(&signs, &["kptrace agent", "bpf"])?;
            ensure!(signs.contains("table inet kptrace") == has_table, "with {arguments:?}, {node} has:\n{signs}");
        }
        watch.process.signal(Signal::KILL)?;
        wait_until_untraced(lab)?;
    }
    Ok(())
}

fn the_silent_master_differs_from_its_twins(lab: &mut KubeletLab) -> Result<()> {
    require_words(
        &run(lab, "tracer", &["check", "--all-nodes"], 0)?.stdout_text(),
        &["30465 kube-system/kubernetes-dashboard ok 3 of 3"],
    )?;
    lab.proxies.get_mut(&Node::Master1).context("no kube-proxy")?.freeze()?;
    lab.node(Node::Master1).sh("iptables-save > ~/rules; iptables -P FORWARD DROP; iptables -F FORWARD")?;
    let expected = [
        "at fault: master1 (firewall-drop); 1 of 1 TCP NodePort failing",
        "failing 1 of 3 master1",
        "master1 FORWARD eth0 → flannel.1: no rule accepted the SYN",
        "master3 FORWARD eth0 → flannel.1: passed",
        "master1 -P FORWARD DROP",
        r#"master3 -A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD"#,
    ];
    require_words(&run(lab, "tracer", &["check", "--all-nodes", "--timeout", "2s"], 2)?.stdout_text(), &expected)?;

    lab.node(Node::Master1).sh("iptables-restore < ~/rules")?;
    lab.node(Node::Master1).set_net_sysctl("ipv4/ip_forward", "0")?;
    let lines = run(lab, "tracer", &["check", "--all-nodes", "--timeout", "2s", "--output", "json"], 2)?.stdout_text();
    let differs =
        json!([{"only_on_failing": ["net.ipv4.ip_forward = 0"], "only_on_working": ["net.ipv4.ip_forward = 1"]}]);
    let expected = json!({"type": "difference", "cause": "forwarding-disabled", "failing": {"node": "master1"}, "differs": differs});
    pattern::require(&expected, &serde_json::from_str(lines.lines().last().context("no output")?)?)?;
    lab.node(Node::Master1).set_net_sysctl("ipv4/ip_forward", "1")
}

fn the_variant_streams_to_the_pod_log(lab: &mut KubeletLab) -> Result<()> {
    let logs = "-n kptrace logs --selector app.kubernetes.io/name=kptrace --tail 100";
    lab.kubectl(&format!("apply -k {WORKSPACE}/deploy/stream"))?;
    lab.wait_for("the streams", logs, |log| log.matches(READY).count() == Node::ALL.len())?;
    let port = connect(lab, &Sees::greeting(DASHBOARD))?;
    lab.wait_for("the attempt", logs, |log| log.contains(&format!(r#""port":{port}"#)))?;
    let records =
        lab.kubectl(logs)?.lines().filter(|line| line.starts_with('{')).map(watch::parse).collect::<Result<_>>()?;
    let output = Output { records, stderr: String::new() };
    crate::chart::require_metrics(lab)?;
    pattern::require(&json!({"rule_trace": false}), output.status("start").context("no start")?)?;
    attempt_from(port, &json!({"node": "master1", "outcome": "answered", "service": {"source": "api"}}))(&output)
}

fn a_node_that_is_down_is_named(lab: &mut KubeletLab) -> Result<()> {
    lab.wait_for("the pods", "-n kptrace get pods --no-headers", |pods| {
        pods.lines().all(|pod| pod.contains("Running"))
    })?;
    lab.kill_kubelet(Node::Master3)?;
    let watch = watch_all(lab, &[])?;
    let port = connect(lab, &Sees::greeting(DASHBOARD))?;
    let output = watch.conclude(attempt_from(port, &json!({"hops": [{"node": "master1"}, {"node": "master2"}]})))?;
    let lost = output.status("node-lost").context("no node is named")?;
    pattern::require(&json!({"node": "master3", "problem": "down"}), lost).context(lost.to_string())?;
    require_words(&output.stderr, &["master3 is down: dial tcp 192.168.50.13:10250"])?;
    require_words(
        &run(lab, "tracer", &["check", "--all-nodes"], 3)?.stdout_text(),
        &["none failing; not traced: master3 (down)", "ok 3 of 3", "master3 is down"],
    )
}
