//! Sentences and names that several causes share.

use std::net::IpAddr;

use model::{facts::kube_proxy::Distribution, net::Address, report::Cause, report::ExpectsReply};
use rules::owner::firewalld;

use super::{case::Case, decision::Basis};
use crate::attempt::PacketDrop;

/// The kernel's own words for a drop. `None` for one that is only predicted.
pub fn drop_evidence(case: &Case, dropped: PacketDrop) -> Option<String> {
    if case.is_predicted() {
        return None;
    }
    // Finding a function takes long, and every verdict's is the same.
    let location = Some(dropped.drop.location).filter(|_| dropped.drop.reason.as_deref() != Some("NETFILTER_DROP"));
    let function = location
        .and_then(|location| case.facts.for_detail().function(location).known())
        .map(|name| format!(" in {name}"))
        .unwrap_or_default();
    let reason = dropped.drop.reason.as_ref().map(|reason| format!(" with reason {reason}")).unwrap_or_default();
    Some(format!("The kernel freed the {}{function}{reason}.", dropped.packet_name()))
}

/// Which rule gave the verdict, if that is known.
pub fn verdict_evidence(case: &Case) -> Option<String> {
    let verdict = case.verdict.as_ref()?;
    let name = verdict.name();
    Some(match verdict.basis {
        Basis::Trace => format!("The verdict came from {name}."),
        Basis::Counter => format!("Only {name} fits that drop, and its counter rose."),
        Basis::Text => format!("By the rules' text, the verdict came from {name}."),
        Basis::Prediction => format!("The rules lead the packet to {name}."),
        Basis::PolicyCounter => format!("The counter of {name} rose."),
    })
}

pub fn distribution(case: &Case) -> Option<Distribution> {
    case.facts.kube_proxy(()).known()?.distribution
}

/// The start of a sentence that says how to restart kube-proxy.
pub fn restart(case: &Case) -> &'static str {
    Distribution::restart(distribution(case))
}

/// Adds to a cause of flushed iptables rules that firewalld is the likely reason, if it runs.
pub fn blame_firewalld(case: &Case, mut cause: Cause) -> Cause {
    if firewalld::is_running(case, case.family()) {
        let (reason, prevention) = firewalld::WIPES_RULES;
        cause.evidence.push(reason.into());
        cause.fix.summary = format!("{} {prevention}", cause.fix.summary);
    }
    cause
}

pub fn kube_proxy_evidence(case: &Case) -> Option<String> {
    let health = case.facts.kube_proxy(()).known()?;
    let mode = health.mode.as_ref().map(|mode| format!(" in {mode} mode")).unwrap_or_default();
    Some(match (&health.process, health.status) {
        (Some(process), _) if health.is_stopped => format!("{process} is stopped, so it syncs nothing."),
        (_, Some(200)) => {
            format!("kube-proxy runs{mode} and calls itself healthy, which says nothing of rules that others changed.")
        }
        (_, Some(status)) => {
            format!("kube-proxy runs{mode}, but its /healthz answers {status}: its syncs are failing or late.")
        }
        (Some(process), None) => format!("{process} runs, but its /healthz on port 10256 does not answer."),
        (None, None) => {
            "No kube-proxy process is visible on this node, and nothing answers on its health port 10256.".into()
        }
    })
}

/// A prediction leaves an address or a port that it does not know as zeros.
pub fn address(address: Address) -> String {
    match (address.ip.is_unspecified(), address.port) {
        (true, 0) => "an endpoint".into(),
        (true, port) => format!("port {port}"),
        (false, 0) => address.ip.to_string(),
        (false, _) => address.to_string(),
    }
}

/// `otherwise` stands for an address that a prediction does not know.
pub fn ip(ip: IpAddr, otherwise: &str) -> String {
    if ip.is_unspecified() { otherwise.into() } else { ip.to_string() }
}

/// `None` in TCP, where it always is.
pub fn why_reply_is_expected(case: &Case) -> Option<String> {
    Some(match case.expects_reply()? {
        ExpectsReply::Dns => "A reply is expected because this is DNS.".into(),
        ExpectsReply::EarlierReply => "A reply is expected because this flow has had replies before.".into(),
    })
}
