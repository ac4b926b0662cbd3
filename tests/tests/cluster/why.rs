//! `why` from a laptop: first with nothing installed, and then with the DaemonSet. No pod's image has a shell.

use std::{fs, os::unix::fs::symlink, sync::Mutex, time::Instant};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    cluster::{
        Mode,
        kubelets::{IMAGE, KubeletLab, server_pod_spec},
    },
    host::Process,
    network::plan::{Node, POD_PORT},
    scenario::pattern,
    wait,
    watch::{self, Output, READY},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::operator::*;

const ADMINISTRATOR: &str = "kubeconfig";
const AGENTS: &str = "get pods,jobs --selector app.kubernetes.io/name=kptrace --no-headers --namespace";

/// The clients that were killed or cut off, and when. The other steps run while their pods' time runs out.
static ABANDONED: Mutex<Vec<(Process, Instant)>> = Mutex::new(Vec::new());

pub fn test() -> Result<()> {
    let steps: [Step; 8] = [
        ("deploying", deploy),
        ("abandoning agents", abandon),
        ("refusals", each_refusal_names_what_is_missing),
        ("a terminal", a_terminal_is_asked_first),
        ("one bad pod", one_bad_pod_of_three_is_found),
        ("the DaemonSet", the_daemon_set_serves_a_user_with_the_documented_roles),
        ("sweeping", a_sweep_ends_in_the_culprits_name),
        ("the abandoned agents", abandoned_agents_go_by_themselves),
    ];
    let walked = walk(Mode::IptablesNft, &steps);
    ABANDONED.lock().expect("no step panics").clear();
    walked
}

/// In the namespace shop, front has a pod on master1, and db one on every node.
fn deploy(lab: &mut KubeletLab) -> Result<()> {
    let workload = |kind: &str, name: &str, mut pod: Value| {
        pod["tolerations"] = json!([{"operator": "Exists"}]);
        let labels = json!({"app": name});
        let spec =
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    };
    let aliases = json!([{"ip": "10.96.0.20", "hostnames": ["db.shop"]}]);
    let front =
        json!({"nodeName": "master1", "hostAliases": aliases, "containers": [{"name": "front", "image": IMAGE}]});
    let spec = json!({"clusterIP": "10.96.0.20", "selector": {"app": "db"}, "ports": [{"port": 5432, "targetPort": POD_PORT}]});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "db"}, "spec": spec});
    let mut dns = server_pod_spec("dns", &["--udp=answers"])?;
    dns["nodeName"] = "master1".into();
    let port = json!({"port": 53, "targetPort": POD_PORT, "protocol": "UDP"});
    let spec = json!({"clusterIP": "10.96.0.53", "selector": {"app": "dns"}, "ports": [port]});
    let kube_dns = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "kube-dns"}, "spec": spec});
    fs::write(lab.client().file("dns.json"), format!("{}\n{kube_dns}", workload("Deployment", "dns", dns)))?;
    lab.kubectl("-n kube-system apply -f ~/dns.json")?;
    let objects =
        [workload("Deployment", "front", front), workload("DaemonSet", "db", server_pod_spec("db", &[])?), service];
    fs::write(lab.client().file("shop.json"), objects.map(|object| object.to_string()).join("\n"))?;
    lab.client().sh("for name in shop abandoned strict; do kubectl create namespace $name; done
         kubectl label namespace strict pod-security.kubernetes.io/enforce=baseline; kubectl -n shop apply -f ~/shop.json")?;
    lab.wait_for("the shop", "-n shop get pods", |pods| pods.matches("1/1").count() == 4)?;
    let listed = lab.kubectl("-n shop get pods --selector app=db -o 'jsonpath={..podIP}'")?;
    let addresses: Vec<_> = listed.split_whitespace().map(|ip| format!("{ip}:{POD_PORT}")).collect();
    symlink(watch::binary()?, lab.client().file("bin/kubectl-kptrace"))?;
    lab.proxies.values_mut().try_for_each(|proxy| proxy.wait_for_rules(&addresses))
}

fn why(lab: &KubeletLab, user: &str, arguments: &str, status: i32) -> Result<Process> {
    run(lab, user, &Vec::from_iter(["why"].into_iter().chain(arguments.split_whitespace())), status)
}

fn require_no_agents(lab: &KubeletLab, namespace: &str) -> Result<()> {
    let left = lab.kubectl(&format!("{AGENTS} {namespace}"))?;
    ensure!(left.is_empty(), "these are left:\n{left}");
    Ok(())
}

/// A client that is stopped keeps its connections open and says nothing, as one whose network is lost.
fn abandon(lab: &mut KubeletLab) -> Result<()> {
    for (node, signal) in [("master2", Signal::KILL), ("master3", Signal::STOP)] {
        let arguments =
            ["watch", "--node", node, "--port", "9", "--launch", "--agent-namespace", "abandoned", "-o", "json"];
        let mut client = lab.client().spawn(as_user(ADMINISTRATOR, watch::binary()?)?.args(arguments))?;
        client.wait_for_stderr(READY)?;
        client.signal(signal)?;
        ABANDONED.lock().expect("no step panics").push((client, Instant::now()));
    }
    ensure!(lab.kubectl(&format!("{AGENTS} abandoned"))?.lines().count() == 4, "there are not two pods and two Jobs");
    Ok(())
}

fn abandoned_agents_go_by_themselves(lab: &mut KubeletLab) -> Result<()> {
    let since = ABANDONED.lock().expect("no step panics").last().context("none was abandoned")?.1;
    let is_running = |node| lab.node(node).sh("pgrep -f 'kptrace agent (--until-idle|[{])' | grep -vx $$ || true");
    wait::within(std::time::Duration::from_secs(120).saturating_sub(since.elapsed()), "the pods to go", || {
        let are_deleted = require_no_agents(lab, "abandoned").is_ok();
        Ok((are_deleted && is_running(Node::Master2)?.is_empty() && is_running(Node::Master3)?.is_empty())
            .then_some(()))
    })
}

fn each_refusal_names_what_is_missing(lab: &mut KubeletLab) -> Result<()> {
    lab.kubectl(
        "create clusterrole reader --verb get,list --resource pods,nodes,services,endpointslices.discovery.k8s.io",
    )?;
    lab.kubectl("create clusterrolebinding reader --clusterrole reader --user tracer")?;
    let mut for_arm = fs::read(watch::binary()?)?;
    for_arm[18] = if cfg!(target_arch = "aarch64") { 62 } else { 183 };
    fs::write(lab.client().file("foreign"), for_arm)?;
    let cases = [
        (ADMINISTRATOR, String::new(), "has no pod of kptrace's DaemonSet. With --launch"),
        (ADMINISTRATOR, "--launch --agent-namespace strict".into(), "pod-security.kubernetes.io/enforce=privileged"),
        (ADMINISTRATOR, format!("--launch --image {IMAGE}"), "has no shell"),
        (ADMINISTRATOR, "--launch --agent-binary /run/lab/foreign".into(), "Give --agent-binary a static kptrace"),
        (ADMINISTRATOR, "--launch --agent-binary /bin/ls".into(), "this kptrace does not run in its pod"),
        (
            "tracer",
            "--launch".into(),
            "RBAC does not let this user create and delete pods, nor get and create pods/exec, nor",
        ),
    ];
    for (user, flags, expected) in cases {
        let said = why(lab, user, &format!("node/master2 svc/kubernetes-dashboard -n kube-system {flags}"), 3)?;
        require_words(&said.stderr_text(), &[expected])?;
        ["kube-system", "strict"].iter().try_for_each(|namespace| require_no_agents(lab, namespace))?;
    }
    lab.kubectl("delete clusterrolebinding reader").map(drop)
}

fn a_terminal_is_asked_first(lab: &mut KubeletLab) -> Result<()> {
    let tmux =
        |arguments: &str| lab.client().sh(&format!("LANG=C.UTF-8 tmux -S ~/tmux.socket -f /dev/null {arguments}"));
    let see = |words: &[&str]| {
        let screen = || tmux("capture-pane -p -J");
        wait::until("the words", || Ok(require_words(&screen()?, words).ok()))
            .or_else(|_| require_words(&screen()?, words))
    };
    tmux("new-session -d -x 100 -y 60 sh > /dev/null 2>&1")?;
    let ask = "'clear; kubectl kptrace why node/master3 svc/kubernetes-dashboard -n kube-system; echo status $?' Enter";
    for (answer, expected) in
        [("n", ["nothing was created", "status 3"]), ("y", ["OK master3 reaches Service", "status 0"])]
    {
        tmux(&format!("send-keys {ask}"))?;
        wait::until("the screen to clear", || Ok((!tmux("capture-pane -p")?.contains("status 3")).then_some(())))?;
        see(&["agents are needed on master2 and master3.", "privileged pod", "Start them? [y/N]"])?;
        require_no_agents(lab, "kube-system")?;
        tmux(&format!("send-keys {answer} Enter"))?;
        see(&expected)?;
    }
    tmux("kill-server")?;
    require_no_agents(lab, "kube-system")
}

fn one_bad_pod_of_three_is_found(lab: &mut KubeletLab) -> Result<()> {
    let in_pod = |rule: &str| format!("nsenter --net --target $(pgrep -f '^/lab serve db') iptables {rule}");
    let name =
        lab.kubectl("-n shop get pods --field-selector spec.nodeName=master3 -o 'jsonpath={.items[0].metadata.name}'")?;
    let name = name.trim();
    lab.node(Node::Master3).sh(&in_pod("-A INPUT -j DROP"))?;
    let said = why(lab, ADMINISTRATOR, "deploy/front db.shop:5432 -n shop --launch -t 2s", 2)?.stdout_text();
    require_words(&said, &["1 of 3 endpoints fails", "[master1 → master3]"])?;
    ensure!(
        said.ends_with(&format!("At fault pod shop/{name} (firewall-drop)\n")),
        "{name} is not the last word:\n{said}"
    );
    lab.node(Node::Master3).sh(&in_pod("-F INPUT"))?;
    require_no_agents(lab, "kube-system")
}

fn the_daemon_set_serves_a_user_with_the_documented_roles(lab: &mut KubeletLab) -> Result<()> {
    install_agents(lab)?;
    bind_roles(lab)?;
    let watch = watch_all(lab, &["-n", "shop", "--from-pod", "deploy/front"])?;
    let said = why(lab, "tracer", "deploy/front svc/db -n shop", 0)?;
    require_words(
        &said.stdout_text(),
        &["Deployment front reaches Service shop/db on port 5432, and each of its 3 endpoints"],
    )?;
    ensure!(said.stderr_text().is_empty(), "it complains: {}", said.stderr_text());
    why(lab, "tracer", "node/master1 svc/db -n shop", 0)?;
    let has_the_pods_four = |output: &Output| {
        let attempts = Value::from_iter(output.attempts().into_iter().cloned());
        ensure!(output.attempts().len() == 4, "{attempts}");
        pattern::require(
            &json!([{"hops": [{"node": "master1"}, {"node": "master3"}], "client_pod": {"namespace": "shop"}}]),
            &attempts,
        )
    };
    watch.conclude(has_the_pods_four).map(drop)
}

fn a_sweep_ends_in_the_culprits_name(lab: &mut KubeletLab) -> Result<()> {
    // master2 enforces a policy that only its CNI knows of.
    lab.node(Node::Master2).sh("iptables -N cali-fw-cali4f2a91c07be
         iptables -A cali-fw-cali4f2a91c07be -m comment --comment 'Drop if no policies passed packet' -j DROP
         iptables -I FORWARD -i cni0 -d 10.32.1.0/24 -m conntrack --ctstate NEW -j cali-fw-cali4f2a91c07be")?;
    require_words(&why(lab, "tracer", "-t 2s", 0)?.stdout_text(), &["OK no fault in", "on 3 nodes", "Limit a policy"])?;
    lab.node(Node::Master1).sh("iptables -I FORWARD -i flannel.1 -p udp -j DROP")?;
    let said = why(lab, "tracer", "-t 2s", 2)?.stdout_text();
    require_words(&said, &["/udp", "At fault master1 (firewall-drop)"])?;
    lab.node(Node::Master1).sh("iptables -D FORWARD -i flannel.1 -p udp -j DROP")?;
    lab.node(Node::Master3).sh("iptables -I FORWARD -i cni0 -m conntrack --ctstate NEW -j DROP")?;
    run(lab, "tracer", &["check", "-A"], 0)?;
    let said = why(lab, "tracer", "-t 2s", 2)?.stdout_text();
    ensure!(!said.contains("API server"), "an agent lost the API server:\n{said}");
    ensure!(said.ends_with("At fault master3 (firewall-drop)\n"), "master3 is not the last word:\n{said}");
    Ok(())
}
