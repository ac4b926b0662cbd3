//! `watch --write`, `replay` and pcapng. That a replay equals its watch is checked by every scenario.

use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options,
    client::{Dial, Sees},
    cluster::{ControlPlane, Mode, User},
    host::Host,
    network::plan::{CLIENT, Node},
    watch::{self, Output, RECORDING, Watch},
};

use crate::{stream::events, support::*};

tests![two_nodes_in_wireshark_and_in_one_stream, the_file_is_guarded, it_gives_no_kernel_address_away];

fn two_nodes_in_wireshark_and_in_one_stream() -> Result<()> {
    let lab = Lab::with(&Options::new(Mode::IptablesNft, &[Node::Master1, Node::Master3]))?;
    let (first, third) = (lab.master1(), lab.node(Node::Master3));
    third.sh("iptables -I FORWARD -p tcp --dport 8443 -j REJECT --reject-with tcp-reset")?;
    let recorded = with_port(&["--write", RECORDING]);
    let (mut on_first, mut on_third) = (Watch::start(first, &recorded)?, Watch::start(third, &recorded)?);
    let has = |count| {
        move |output: &Output| {
            ensure!(output.attempts().len() == count, "expected {count} attempts");
            Ok(())
        }
    };
    let mut visits = vec![lab.visit_dashboard()?];
    on_first.wait_until(has(1))?;
    visits.push(lab.connect(Node::Master3.node_port(), &Sees::Refused)?);
    on_third.wait_until(has(1))?;
    visits.push(lab.visit_dashboard()?);
    on_first.conclude(has(2))?;
    on_third.conclude(has(1))?;

    fs::copy(third.file("watch.kpt"), first.file("third.kpt"))?;
    let merged = Output::of(&watch::replay(first, &["/run/lab/third.kpt", RECORDING, "--output", "json"])?)?;
    let order: Vec<_> = merged.attempts().iter().map(|attempt| attempt["client"]["port"].clone()).collect();
    ensure!(order == ports(&visits), "the attempts are not in the order in which they were made: {order:?}");

    let kptrace = watch::binary()?.display().to_string();
    let packets = first.sh(&format!(
        "{kptrace} replay {RECORDING} ~/third.kpt --output pcapng > ~/steps.pcapng
         tshark -n -r ~/steps.pcapng -T fields -e tcp.dstport -e _ws.malformed -e frame.comment"
    ))?;
    let steps: usize = merged.attempts().iter().filter_map(|attempt| attempt["path"].as_array()).map(Vec::len).sum();
    ensure!(packets.lines().count() == steps, "expected {steps} packets:\n{packets}");
    for expected in [
        "30465\t\tmaster1 received in=eth0: passed",
        "8443\t\tmaster1 PREROUTING in=eth0 mark=0x4000: passed",
        "8443\t\tmaster3 FORWARD in=eth0 out=flannel.1 mark=0x4000: dropped",
        "REFUSED kube-system/kubernetes-dashboard, firewall-reject: ",
    ] {
        ensure!(packets.contains(expected), "no packet has {expected:?}:\n{packets}");
    }
    ensure!(!packets.contains("alformed"), "tshark cannot read some packets:\n{packets}");
    Ok(())
}

fn the_file_is_guarded() -> Result<()> {
    let host = Host::new("alone")?;
    let (file, kptrace) = (host.file("watch.kpt"), watch::binary()?.display().to_string());
    let refusal = |command: &str| host.sh(&format!("! {command} 2>&1"));

    let said = refusal(&format!("{kptrace} watch --write {RECORDING} --services /run/lab/missing.yaml"))?;
    ensure!(said.contains("missing.yaml") && !file.exists(), "a watch that did not start left its file: {said}");

    // The host has no route to this server.
    let server = format!("https://operator:hunter2@{}:6443", CLIENT.v4);
    let authority = r#""certificate-authority":"/run/lab/apiserver.crt""#;
    let kubeconfig = ControlPlane::kubeconfig_for(&server, User::Admin);
    fs::write(host.file("kubeconfig"), kubeconfig.replace(authority, r#""insecure-skip-tls-verify":true"#))?;
    let watch = Watch::start(&host, &with_port(&["--write", RECORDING]))?;
    watch.conclude(|output| require_one_warning(output, "API"))?.require_same_replay(&host)?;
    let recording = fs::read_to_string(&file)?;
    ensure!(recording.contains(&format!("https://{}:6443", CLIENT.v4)), "the server is not named:\n{recording}");
    ensure!(!recording.contains("hunter2") && !recording.contains("lab-admin"), "a secret is in:\n{recording}");
    ensure!(fs::metadata(&file)?.permissions().mode() & 0o777 == 0o600, "others can read the recording");

    let said = refusal(&format!("{kptrace} watch --write {RECORDING}"))?;
    ensure!(said.contains("already exists") && fs::read_to_string(&file)? == recording, "overwritten: {said}");

    let said = refusal(&format!("script -qec '{kptrace} replay {RECORDING} --output pcapng' /dev/null"))?;
    ensure!(said.contains("garble the terminal"), "pcapng went to a terminal: {said}");
    Ok(())
}

fn it_gives_no_kernel_address_away() -> Result<()> {
    let host = lone_host()?;
    host.sh("iptables-nft -I INPUT -p tcp --dport 30466 -j REJECT")?;
    let watch = Watch::start(&host, &["--no-api", "--port", "30465-30466", "--write", RECORDING])?;
    for port in [30465, 30466].repeat(5) {
        Dial::to(([127, 0, 0, 1], port).into()).expect(&host, &Sees::Refused)?;
    }
    watch.conclude(|output| (output.attempts().len() == 10).then_some(()).context("expected ten attempts"))?;
    let lines = events(&fs::read_to_string(host.file("watch.kpt"))?)?;
    let numbers =
        |pointer| -> BTreeSet<_> { lines.iter().filter_map(|line| line.pointer(pointer)?.as_u64()).collect() };
    let (locations, buffers) = (numbers("/seen/place/dropped/location"), numbers("/seen/buffer"));
    ensure!(locations.len() > 1 && locations.iter().all(|it| *it < 100), "locations are not numbered: {locations:?}");
    // Addresses in one heap share their upper bits, and would still do so under one XOR key.
    let upper: BTreeSet<_> = buffers.iter().map(|buffer| buffer >> 40).collect();
    ensure!(upper.len() > 1, "the buffers are not hashed: {buffers:x?}");
    Ok(())
}
