//! Failures among other traffic, at a rate that an unoptimised kptrace holds on a loaded machine.
//!
//! That rate evicts no attempt. The engine's own tests do, and so does the benchmark `busy`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::{Mode, objects::Pod},
    load::Trial,
    network::plan::{Node, POD_PORT},
    scenario::pattern,
    watch::Watch,
};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::support::*;

tests![
    replies_are_lost,
    syns_are_dropped_while_endpoints_change,
    the_same_in_nftables_mode,
    the_same_without_the_api_server,
    the_same_without_hooks,
    syns_are_dropped_among_a_scan,
    syns_are_dropped_among_a_flood,
    an_accept_queue_overflows_for_a_moment,
];

fn replies_are_lost() -> Result<()> {
    Trial::RepliesLost.run(Mode::IptablesNft, "", 200, 100)?.require_exact()
}

fn syns_are_dropped_while_endpoints_change() -> Result<()> {
    Trial::DroppedWhileEndpointsChange.run(Mode::IptablesNft, "", 400, 100)?.require_exact()
}

fn the_same_in_nftables_mode() -> Result<()> {
    Trial::DroppedWhileEndpointsChange.run(Mode::Nftables, "", 400, 100)?.require_exact()
}

fn the_same_without_the_api_server() -> Result<()> {
    Trial::DroppedWhileEndpointsChange.run(Mode::IptablesNft, "--no-api", 400, 100)?.require_exact()
}

fn the_same_without_hooks() -> Result<()> {
    Trial::DroppedWhileEndpointsChange.run(Mode::IptablesNft, "--no-hooks", 400, 100)?.require_exact()
}

fn syns_are_dropped_among_a_scan() -> Result<()> {
    Trial::DroppedAmongScan.run(Mode::IptablesNft, "", 500, 500)?.require_exact()
}

fn syns_are_dropped_among_a_flood() -> Result<()> {
    Trial::DroppedAmongFlood.run(Mode::IptablesNft, "", 500, 500)?.require_exact()
}

/// The queue has room again long before the SYN is called unanswered, and the client has given up by then.
fn an_accept_queue_overflows_for_a_moment() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.apply_pod(Pod { ready: false, ..Pod::default() })?;
    lab.apply_pod(Pod { name: "slow".into(), node: Node::Master1, serves: false, ..Pod::default() })?;
    lab.sync()?;
    let listener = lab.network.host("slow")?.in_network(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    listener.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, POD_PORT)).into())?;
    listener.listen(0)?;
    let to = Node::Master1.node_port();
    let _queued = lab.connect(to, &Sees::Hang)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    let ignored = lab.client().in_network(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    ensure!(ignored.connect_timeout(&to.into(), Duration::from_millis(100)).is_err(), "the queue was not full");
    drop(ignored);
    listener.accept()?;
    let expected = json!({"outcome": "unanswered", "cause": {"code": "accept-queue-full"}, "pod": {"name": "slow"}});
    watch.conclude(|output| pattern::require(&expected, output.only_attempt()?))?;

    // The same listener, once its reply has to wait for ARP.
    let watch = Watch::start(lab.master1(), &PORT)?;
    lab.network
        .host("slow")?
        .sh("ip route add 192.168.50.0/24 via 10.32.1.99; ip route add 10.32.1.1 via 10.32.1.99")?;
    lab.connect(to, &Sees::Timeout)?;
    let output = watch.conclude(|output| output.only_attempt()?["cause"].as_object().map(drop).context("no cause"))?;
    ensure!(output.records.iter().all(|it| it["cause"]["code"] != "accept-queue-full"), "the queue was blamed");
    Ok(())
}
