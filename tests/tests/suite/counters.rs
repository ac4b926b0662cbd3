//! Without the trace, a rule's own counter confirms it or clears it.

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::Mode,
    network::plan::Node,
    scenario::pattern,
    watch::{Output, Watch},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

tests![
    a_rule_added_during_the_watch_is_confirmed,
    a_native_rule_is_confirmed_only_by_a_counter_after_its_matches,
    a_rule_that_fits_and_counted_nothing_is_not_blamed,
    nor_in_legacy_tables,
    a_counter_that_rises_for_others_blames_no_connection_that_works,
];

fn frozen_lab(mode: Mode) -> Result<Lab> {
    let mut lab = Lab::start(mode)?;
    lab.freeze(Node::Master1).map(|()| lab)
}

fn require_drop(lab: &Lab, watch: Watch, expected: &Value) -> Result<Output> {
    let port = lab.connect(Node::Master1.node_port(), &Sees::Timeout)?.source_port;
    watch.conclude(|output| require_attempts(output, &[port], expected))
}

/// Its counter was not read before the first SYN, but is before the second.
fn a_rule_added_during_the_watch_is_confirmed() -> Result<()> {
    let lab = frozen_lab(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    lab.master1().sh("iptables -I FORWARD -i eth0 -j DROP")?;
    let expected = json!({"cause": {"code": "firewall-drop", "certainty": "observed"}, "rule": {"position": 1}});
    require_drop(&lab, watch, &expected).map(drop)
}

fn a_native_rule_is_confirmed_only_by_a_counter_after_its_matches() -> Result<()> {
    let lab = frozen_lab(Mode::IptablesNft)?;
    lab.master1()
        .sh("nft 'add table inet site; add chain inet site through { type filter hook forward priority 5; }'")?;
    for (rule, certainty) in [("iifname eth0 counter drop", "observed"), ("counter iifname eth0 drop", "inferred")] {
        lab.master1().sh(&format!("nft flush chain inet site through; nft add rule inet site through {rule}"))?;
        let expected = json!({"cause": {"certainty": certainty}, "rule": {"table": "site", "position": 1}});
        require_drop(&lab, Watch::start(lab.master1(), &PORT)?, &expected)?;
    }
    Ok(())
}

fn a_rule_that_fits_and_counted_nothing_is_not_blamed() -> Result<()> {
    the_rule_that_dropped_is_gone(Mode::IptablesNft)
}

fn nor_in_legacy_tables() -> Result<()> {
    the_rule_that_dropped_is_gone(Mode::IptablesLegacy)
}

/// By the time that kptrace reads the rules, only FORWARD's policy fits the drop.
fn the_rule_that_dropped_is_gone(mode: Mode) -> Result<()> {
    let mut lab = Lab::start(mode)?;
    silence_master1(&mut lab)?;
    lab.master1().sh("iptables -t mangle -I FORWARD -i eth0 -j DROP")?;
    let mut watch = Watch::start(lab.master1(), &PORT)?;
    watch.process.signal(Signal::STOP)?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    lab.master1().sh("iptables -t mangle -F FORWARD")?;
    watch.process.signal(Signal::CONT)?;
    let output = watch.conclude(|output| {
        let attempt = output.only_attempt()?;
        let cause = json!({"code": "firewall-drop", "hook": "FORWARD", "fix": {"command": null}});
        pattern::require(&json!({"cause": cause, "rule": {"table": "nat"}}), attempt)?;
        ensure!(pattern::text(&attempt["cause"]["evidence"]).contains("did not rise"), "the counter is not mentioned");
        Ok(())
    });
    output.map(drop)
}

fn a_counter_that_rises_for_others_blames_no_connection_that_works() -> Result<()> {
    let lab = frozen_lab(Mode::IptablesNft)?;
    lab.master1().sh("iptables -P FORWARD DROP; iptables -I INPUT -p tcp --dport 9 -j REJECT")?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    lab.connect(Node::Master1.port(9), &Sees::Refused)?;
    let visit = lab.visit_dashboard()?;
    watch.conclude(|output| require_attempts(output, &[visit.source_port], &answered())).map(drop)
}
