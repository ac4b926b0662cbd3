//! `firewall-drop` and `firewall-reject`: a verdict of anyone's rule, in any table or hook.

use super::*;
use crate::{
    diagnose::{allow, decision::Decision},
    facts::rules::{Action, Backend, ChainId, TableId},
    net::{Hook, Mark},
    text,
};

pub fn find(case: &Case) -> Option<Cause> {
    let fall = case.netfilter_fall()?;
    let answer = case.journey.reply_packet().filter(|_| fall.direction() == Direction::Request);
    let has_reject_rule =
        case.verdict.as_ref().and_then(Decision::summary).is_some_and(|rule| rule.action == Action::Reject);
    let (code, verb) = if answer.is_some() || has_reject_rule {
        (CauseCode::FirewallReject, "rejects")
    } else {
        (CauseCode::FirewallDrop, "drops")
    };
    let packet = fall.packet_name();
    let lead = match fall.direction() {
        Direction::Request if case.journey.dnat.is_some() => {
            format!("This node translates the SYN to {}, then ", case.target_name())
        }
        Direction::Request => "The SYN reaches this node, then ".into(),
        Direction::Reply => format!("{} answers, then ", case.target_name()),
    };
    let object = if fall.seen.tunnel.is_none() && fall.direction() == Direction::Request {
        "it".into()
    } else {
        format!("the {packet}")
    };
    let culprit = match (&case.verdict, fall.hook()) {
        _ if !fall.is_on_node() => "the pod's own firewall".into(),
        (Some(verdict), _) => verdict.name(),
        (None, Some(hook)) => format!("a rule or policy on its {hook} hook"),
        (None, None) => "a netfilter rule or policy".into(),
    };
    let mut cause = Cause::new(code, format!("{lead}{culprit} {verb} {object}.")).at(fall);
    cause = cause.observed_if(case.verdict.as_ref().is_none_or(|verdict| verdict.certainty == Certainty::Observed));
    cause.evidence.push(match &case.verdict {
        Some(verdict) if verdict.is_policy() => {
            format!("No rule of {} accepted the {packet}, and its policy is DROP.", verdict.id.chain)
        }
        Some(verdict) if verdict.trail.len() > 1 => format!(
            "The {packet} came to that rule by {}.",
            verdict.trail.iter().map(|chain| chain.as_str()).collect::<Vec<_>>().join(" → ")
        ),
        _ => case.drop_evidence(fall),
    });
    cause.evidence.extend(
        answer.map(|answer| format!("The client's {answer} was made by that rule, not by a router or the server.")),
    );
    if !fall.is_on_node() {
        return Some(cause.fix(pod_fix(case, fall)));
    }
    let chain = match &case.verdict {
        // An accept in the base chain also covers the reply. Elsewhere it would skip marking.
        Some(verdict) if matches!(verdict.id.chain.table.name.as_str(), "mangle" | "raw") => {
            Some(verdict.id.chain.clone())
        }
        Some(verdict) => Some(verdict.id.chain.table.chain(verdict.base_chain())),
        None => {
            let suspect = untraced_suspect(case, fall);
            cause.evidence.push(match &suspect {
                Some(chain) => format!("No trace names the rule. {chain} has policy DROP."),
                None => "No trace names the rule.".into(),
            });
            suspect
        }
    };
    let Some(chain) = chain else {
        let hook = fall.hook().map(|hook| format!(" on {hook}")).unwrap_or_default();
        return Some(cause.fix(Fix::new(format!("Find the rule{hook} whose counter rises with each try (iptables-save -c, nft list ruleset), and accept this traffic before it."))));
    };
    Some(match missing_kube_forward(case, fall, &chain) {
        Some((why, fix)) => Cause { summary: format!("{} {why}", cause.summary), ..cause }.fix(fix),
        None => cause.fix(case.allow(&chain, fall.seen.sighting, advice(case, fall))),
    })
}

/// kube-proxy accepts what it has marked for masquerading, but only if FORWARD jumps to its chain.
fn missing_kube_forward(case: &Case, fall: Fall, chain: &ChainId) -> Option<(String, Fix)> {
    let is_marked = case.journey.request.bare().any(|sighting| sighting.mark != Mark(0)) && case.journey.dnat.is_some();
    if chain.name != "FORWARD" || chain.table.backend == Backend::Nftables || !is_marked || fall.seen.tunnel.is_some() {
        return None;
    }
    let forward = case.facts.chain(chain.clone())?.as_ref()?;
    let kube_forward = case.facts.chain(chain.table.chain("KUBE-FORWARD"))?.as_ref()?;
    let is_policy = case.verdict.as_ref().is_none_or(Decision::is_policy);
    if !is_policy
        || forward.jump_to("KUBE-FORWARD").is_some()
        || !kube_forward.rules.iter().any(|rule| rule.action == Action::Accept)
    {
        return None;
    }
    let fix = Fix::new("Restore the jump, or restart kube-proxy on this node, and find what flushed FORWARD.");
    let fix = case.insert_iptables(fix, chain, "-m comment --comment 'kubernetes forwarding rules' -j KUBE-FORWARD");
    let lasting = "kube-proxy writes this jump itself when it starts, so it survives a reboot, but not the next flush.";
    Some(("The jump to KUBE-FORWARD, which would accept it, is missing.".into(), fix.lasting(lasting)))
}

/// The one filter chain on the drop's hook that drops by policy, among those that no trace covers.
fn untraced_suspect(case: &Case, fall: Fall) -> Option<ChainId> {
    let (family, hook) = (fall.seen.outermost().source.family(), fall.hook()?);
    let is_untraced = |backend: &&Backend| {
        **backend == Backend::IptablesLegacy || **backend == Backend::IptablesNft && !case.start.setup.rule_trace
    };
    let chains = case
        .facts
        .backends(family)?
        .iter()
        .filter(is_untraced)
        .map(|backend| TableId::new(*backend, family, "filter").chain(hook.name()));
    let mut dropping = chains
        .filter(|id| case.facts.chain(id.clone()).and_then(Option::as_ref).is_some_and(|chain| chain.drops_by_policy));
    dropping.next().filter(|_| dropping.next().is_none())
}

fn advice(case: &Case, fall: Fall) -> String {
    let (target, is_forwarded) = (case.target(), fall.hook() == Some(Hook::Forward));
    let what: String = match fall.seen.tunnel.map(|tunnel| tunnel.outer.tuple.destination.port) {
        Some(0) => "IPIP between all nodes".into(),
        Some(port) => format!("UDP port {port} between all nodes"),
        None if is_forwarded => format!("forwarded traffic to the pods (here {target})"),
        None => format!("TCP port {}", fall.seen.request_tuple().destination.port),
    };
    allow::advice(&what, case.verdict.as_ref().and_then(Decision::owner), is_forwarded)
}

fn pod_fix(case: &Case, fall: Fall) -> Fix {
    let wiring = fall.seen.namespace.and_then(|namespace| case.facts.wiring(namespace)?.as_ref());
    let look = wiring.map(|wiring| {
        format!(" See them with nsenter --net={} iptables-save -c, or nft list ruleset.", text::word(&wiring.path))
    });
    Fix::new(format!(
        "Change the rules inside the pod, which an init container or a sidecar may have written.{}",
        look.unwrap_or_default()
    ))
}
