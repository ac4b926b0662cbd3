//! A healthy, busy cluster with rollouts, probes and firewall reloads. No attempt may get a cause.

use std::{env, fs, thread, time::Duration};

use anyhow::{Result, ensure};
use kptrace_lab::{
    client::{Dial, Sees},
    cluster::kubelets::{KubeletLab, server_pod_spec},
    host::Host,
    network::plan::{Node, POD_PORT},
    watch::Watch,
};
use rustix::process::Signal;
use serde_json::json;

const NAME: &str = "rolling";
const NODE_PORT: u16 = 30200;
const BETWEEN_CONNECTIONS: Duration = Duration::from_millis(20);

/// What a firewall's owner does to its own chain and table.
const RELOAD: &str = r"
    printf '*filter\n:site -\n-A site -p tcp --dport 23 -j DROP\nCOMMIT\n' | iptables-restore --noflush
    iptables -C FORWARD -j site 2> /dev/null || iptables -I FORWARD -j site
    echo 'table inet site; delete table inet site
          table inet site { chain in { type filter hook prerouting priority -10; tcp dport 23 drop; }; }' | nft -f -";

/// `watch` starts a watch of the whole cluster with these arguments.
pub fn run(lab: &mut KubeletLab, watch: fn(&KubeletLab, &[&str]) -> Result<Watch>) -> Result<()> {
    let rollouts: u32 = env::var("KPTRACE_SOAK_ROLLOUTS").map_or(Ok(1), |text| text.parse())?;
    deploy(lab)?;
    let watch = watch(lab, &["--service", &format!("default/{NAME}")])?;
    let (client, nodes) = (lab.client().clone(), Node::ALL.map(|node| lab.node(node).clone()));
    let connections = thread::scope(|scope| {
        let rolling = scope.spawn(|| (0..rollouts).try_for_each(|_| roll(&client)));
        let reloading = scope.spawn(|| (0..rollouts * 4).try_for_each(|_| reload(&nodes)));
        let mut count = 0;
        while !rolling.is_finished() {
            let to = Node::ALL[count % Node::ALL.len()].port(NODE_PORT);
            Dial::to(to).expect(&client, &Sees::greeting(NAME))?;
            thread::sleep(BETWEEN_CONNECTIONS);
            count += 1;
        }
        [rolling, reloading].into_iter().try_for_each(|it| it.join().expect("it does not panic")).map(|()| count)
    })?;
    let output = watch.stop(Signal::TERM, |_| Ok(()))?;
    let alarms: Vec<_> = output.records.iter().filter(|record| record["cause"].is_object()).collect();
    ensure!(alarms.is_empty(), "{} records have a cause, such as {}", alarms.len(), alarms[0]);
    let attempts = output.attempts();
    let by_client = attempts.iter().filter(|it| it["destination"]["port"] == NODE_PORT).count();
    let refused_probes = attempts
        .iter()
        .filter(|it| it["outcome"] == "refused" && it["notes"].to_string().contains("kubelet-probe"))
        .count();
    println!("soak: {rollouts} rollouts, {connections} connections, {refused_probes} refused probes, and no cause");
    ensure!(by_client == connections && refused_probes > 0, "{by_client} of {connections} connections were reported");
    nodes.iter().try_for_each(|node| node.sh("iptables -D FORWARD -j site; nft delete table inet site").map(drop))?;
    lab.kubectl(&format!("delete service {NAME}"))?;
    lab.kubectl(&format!("scale deployment {NAME} --replicas 0")).map(drop)
}

/// Each server listens after 3 s, and serves for 3 s more once it is told to end.
fn deploy(lab: &mut KubeletLab) -> Result<()> {
    let mut spec = server_pod_spec(NAME, &["--delay=3"])?;
    spec["tolerations"] = json!([{"operator": "Exists"}]);
    spec["terminationGracePeriodSeconds"] = 4.into();
    spec["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": POD_PORT}, "periodSeconds": 1});
    spec["containers"][0]["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 3}}});
    let labels = json!({"app": NAME});
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": NAME},
        "spec": {
            "replicas": 3,
            "strategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}},
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    });
    let ports = json!([{"port": 443, "targetPort": POD_PORT, "nodePort": NODE_PORT}]);
    let spec = json!({"type": "NodePort", "selector": labels, "ports": ports});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": NAME}, "spec": spec});
    fs::write(lab.client().file("rolling.json"), format!("{deployment}\n{service}"))?;
    lab.kubectl("apply -f ~/rolling.json")?;
    lab.wait_for("the Deployment", "get pods", |pods| pods.matches("1/1").count() == 3)?;
    Node::ALL.iter().try_for_each(|node| Dial::to(node.port(NODE_PORT)).wait_for(lab.client(), &Sees::greeting(NAME)))
}

/// Returns once the old pods have gone.
fn roll(client: &Host) -> Result<()> {
    let pods = || client.sh(&format!("kubectl get pods --no-headers --selector app={NAME}"));
    let old = pods()?;
    client.sh(&format!("kubectl rollout restart deployment {NAME}"))?;
    kptrace_lab::wait::within(Duration::from_secs(120), "the rollout", || {
        thread::sleep(Duration::from_secs(1));
        let now = pods()?;
        Ok(old.lines().filter_map(|line| line.split(' ').next()).all(|name| !now.contains(name)).then_some(()))
    })
}

fn reload(nodes: &[Host]) -> Result<()> {
    thread::sleep(Duration::from_secs(2));
    nodes.iter().try_for_each(|node| node.sh(RELOAD).map(drop))
}
