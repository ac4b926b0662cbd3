//! deploy/ as shipped, used by someone with the documented roles and no other privilege.
//!
//! Kubelets are dear to start, so this is one test whose steps each leave the cluster as they found it.

use std::{fs, os::unix::fs::symlink, process::Command};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    client::{Dial, Sees},
    cluster::{
        ControlPlane, Mode, User,
        kubelets::{IMAGE, KubeletLab, WORKSPACE},
    },
    host::{self, FILES, Process},
    network::plan::{DASHBOARD, Node},
    scenario::pattern,
    wait,
    watch::{self, Output, READY, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{machine, soak};

const MANUAL: &str = include_str!("../../../docs/cluster.md");
const BLOCK: &str = "-p udp --dport 8472 -j DROP";

type Step = (&'static str, fn(&mut KubeletLab) -> Result<()>);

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
    let mut lab = KubeletLab::start(Mode::IptablesNft)?;
    fs::write(lab.client().file("tracer"), ControlPlane::kubeconfig(User::Tracer))?;
    let walked = STEPS.iter().try_for_each(|(name, step)| step(&mut lab).context(*name));
    let after = machine::state()?;
    ensure!(after == before, "the machine has changed\n--- before\n{before}--- after\n{after}");
    walked
}

/// With no capability, and the kubeconfig of that name.
fn as_user(user: &str, program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
    let mut command = host::command("setpriv")?;
    command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(program).env("KUBECONFIG", format!("{FILES}/{user}"));
    Ok(command)
}

fn run(lab: &KubeletLab, user: &str, arguments: &[&str], status: i32) -> Result<Process> {
    let mut process = lab.client().spawn(as_user(user, watch::binary()?)?.args(arguments))?;
    let ended = process.wait()?;
    ensure!(ended.code() == Some(status), "expected status {status}, and found {ended}\n{}", process.log());
    Ok(process)
}

fn watch_all(lab: &KubeletLab, arguments: &[&str]) -> Result<Watch> {
    let mut command = as_user("tracer", watch::binary()?)?;
    let mut process = lab.client().spawn(command.args(["watch", "--all-nodes", "--output", "json"]).args(arguments))?;
    process.wait_for_stderr(READY)?;
    Ok(Watch { process })
}

fn connect(lab: &KubeletLab, sees: &Sees) -> Result<u16> {
    Ok(Dial::to(Node::Master1.node_port()).expect(lab.client(), sees)?.source_port)
}

fn attempt_from(port: u16, expected: &Value) -> impl Fn(&Output) -> Result<()> {
    move |output| {
        let attempts = output.attempts();
        pattern::require(
            expected,
            attempts.iter().find(|it| it["client"]["port"] == port).context("there is no attempt")?,
        )
    }
}

fn require_words(text: &str, words: &[&str]) -> Result<()> {
    let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let missing: Vec<_> = words.iter().filter(|words| !flowing.contains(**words)).collect();
    ensure!(missing.is_empty(), "{missing:?} not in:\n{text}");
    Ok(())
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
    let said = run(lab, "kubeconfig", &["watch", "--all-nodes"], 1)?.stderr_text();
    let command = said.trim_end().rsplit_once(": ").context("no command")?.1.replace("IMAGE", IMAGE);
    symlink(watch::binary()?, lab.client().file("bin/kptrace"))?;
    require_words(&lab.client().sh(&format!("{command} --dry-run=client"))?, &["daemonset.apps/kptrace created"])
}

fn install(lab: &mut KubeletLab) -> Result<()> {
    let listening = |lab: &KubeletLab| {
        Node::ALL.iter().map(|node| lab.node(*node).sh("ss -Hlntup | grep kptrace || true")).collect::<Result<String>>()
    };
    lab.kubectl(&format!("apply -k {WORKSPACE}/deploy"))?;
    lab.wait_for("the agents", "-n kptrace get pods", |pods| pods.matches("1/1").count() == Node::ALL.len())?;
    ensure!(listening(lab)?.is_empty(), "an agent has a port: {}", listening(lab)?);
    for node in Node::ALL {
        ensure!(tracing(lab, node)?.is_empty(), "{node} is traced unasked");
    }
    require_words(&run(lab, "tracer", &["watch", "--all-nodes"], 1)?.stderr_text(), &["forbidden", "kptrace-user"])?;
    let bindings: Vec<_> =
        MANUAL.lines().filter(|line| line.starts_with("kubectl ") && line.contains("binding ")).collect();
    ensure!(!bindings.is_empty(), "the manual does not say how to bind the roles");
    lab.client().sh(&bindings.join("\n"))?;
    lab.wait_for("the bindings", "auth can-i list nodes --as tracer --as-group tracers", |said| said.contains("yes"))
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
        &["master1 ok master2 ok master3 ok"],
    )?;
    lab.proxies.get_mut(&Node::Master1).context("no kube-proxy")?.freeze()?;
    lab.node(Node::Master1).sh("iptables-save > ~/rules; iptables -P FORWARD DROP; iptables -F FORWARD")?;
    let expected = [
        "1 of 3 nodes failing: master1 (firewall-drop)",
        "master1 firewall-drop master2 ok master3 ok",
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
        &["master1 ok master2 ok", "master3 is down"],
    )
}
