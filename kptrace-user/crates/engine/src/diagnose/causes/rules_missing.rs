//! `rules-missing`, and `port-taken` when a process of the node gets the SYN instead.

use model::{
    event::{RuleHit, Verdict},
    facts::{
        cluster::{Role, Source},
        ipvs,
        rules::{Action, Backend, ChainId, TableId, Treatment},
    },
};

use super::*;
use crate::diagnose::{allow, decision::Decision, intent::Intent};

const RESTART: &str =
    "Restart kube-proxy on this node, read its log if the rules stay away, and find what removed them.";

const UNCHANGED: &str = "The Service has an entry in kube-proxy's rules, yet the SYN passed the nat chains unchanged.";

const OLD_ENTRY: &str = "Without seeing inside netfilter's hooks, kptrace cannot rule out that the SYN met an older \
                         conntrack entry, for which the nat chains do not run.";

const TRY_ANOTHER_PORT: &str = "First connect from another source port: if that works, the rules are fine and an old conntrack entry was to blame.";

pub fn find(case: &Case) -> Option<Cause> {
    let intent = case.untranslated()?;
    if is_served_without_rules(case, intent) {
        return None;
    }
    let (evidence, fix) = what_is_missing(case, intent)?;
    let (name, destination) = (&intent.service.name, case.destination());
    let nothing = if case.balancing().is_some() { "nothing" } else { "no rule" };
    let cause = match case.taker().filter(|_| case.is_taken_on_node()) {
        Some(socket) => {
            let owner = case.owner_name(socket);
            let is_reserving = case.facts.owner(socket).is_some_and(|owner| owner.process == "kube-proxy");
            let summary = format!(
                "No rule translated this SYN for {name}, so {owner}, which listens on port {}, got it instead.",
                destination.port
            );
            Cause::new(CauseCode::PortTaken, summary)
                .also(is_reserving.then(|| "kube-proxy holds that socket only to reserve the port and never accepts, so clients connect and then hang.".into()))
        }
        None => Cause::new(
            CauseCode::RulesMissing,
            format!("{destination} belongs to {name}, but {nothing} on this node translated the SYN."),
        ),
    };
    let changed = intent
        .port
        .and_then(|port| port.changed_at)
        .filter(|changed| case.attempt.started().since(*changed).as_secs() < 2);
    // Without hooks, an old conntrack entry cannot be told from rules that are there and do not match.
    let may_be_old_entry = !case.start.setup.hooks && evidence == UNCHANGED;
    let is_current = intent.service.source != Source::File && changed.is_none() && !may_be_old_entry;
    let recent = changed
        .map(|_| "The Service changed within two seconds of the SYN, so kube-proxy may only have been late.".into());
    let cause = cause.observed_if(is_current).because(evidence).also(recent).also(case.kube_proxy_evidence());
    Some(match may_be_old_entry {
        true => cause.also(Some(OLD_ENTRY.into())).fix(Fix::new(format!("{TRY_ANOTHER_PORT} {RESTART}"))),
        false => cause.fix(fix),
    })
}

/// Whether the Service can work although netfilter translates nothing.
fn is_served_without_rules(case: &Case, intent: &Intent) -> bool {
    let is_other_proxy = case.ebpf_proxy().is_some();
    // A node-local DNS cache takes a ClusterIP for itself, and a load balancer may be a real machine.
    let is_answered_elsewhere = case.is_answered() && intent.role != Role::NodePort;
    is_other_proxy && case.entry().is_none() || is_answered_elsewhere || intent.endpoint(case.destination()).is_some()
}

fn what_is_missing(case: &Case, intent: &Intent) -> Option<(String, Fix)> {
    let (hook, name) = (case.nat_hook(), &intent.service.name);
    let is_judged = case.netfilter_drop().is_some();
    let restart = Fix::new(RESTART);
    if ipvs::is_proxy_mode(case.links()) && case.entry().is_none() {
        let evidence =
            format!("kube-proxy is in IPVS mode, and IPVS has no virtual service for {}.", case.destination());
        return case.balancing()?.service.is_none().then_some((evidence, restart));
    }
    let Some(rules) = case.facts.proxy(case.destination()) else {
        return (!is_judged).then(|| ("The SYN passed the nat chains unchanged.".into(), restart));
    };
    let Some(rules) = rules else {
        return Some((format!("This node has no {} rules of kube-proxy's at all.", case.family()), restart));
    };
    let Some(entry) = case.entry() else {
        return Some((format!("kube-proxy's {} rules have nothing for {name} on this port.", rules.backend), restart));
    };
    if entry.treatment != Treatment::Translate {
        return None;
    }
    let nat = TableId::new(rules.backend, case.family(), "nat").chain(hook.name());
    let restore_jump = |summary: &str| match rules.backend {
        Backend::Nftables => Fix::new(RESTART),
        backend => restore_service_jump(summary, &case.iptables(backend, case.family()), &nat),
    };
    if !rules.hooked.contains(&hook) {
        let evidence =
            format!("The Service's rules exist, but nothing on the {hook} hook jumps to them ({}).", rules.backend);
        return Some((
            evidence,
            restore_jump(
                "Restore the jump to kube-proxy's rules, or restart kube-proxy, and find what flushed the chain.",
            ),
        ));
    }
    if intent.role == Role::NodePort && rules.node_port_addresses.as_ref().is_some_and(Vec::is_empty) {
        return Some((
            "The Service's rules exist, but no rule leads to the NodePort rules on any address.".into(),
            restart,
        ));
    }
    let is_nat_verdict = |hit: &RuleHit| {
        hit.verdict != Verdict::Drop && (hit.table.name.as_str(), hit.base_chain.as_str()) == ("nat", hook.name())
    };
    match Decision::for_syn(case.transmission.hits, case.facts, is_nat_verdict, |action| {
        matches!(action, Action::Accept | Action::Return)
    }) {
        Some(rule)
            if rule.owner() != Some("kube-proxy")
                && !case
                    .transmission
                    .hits
                    .iter()
                    .any(|hit| hit.chain == "KUBE-NODEPORTS" && hit.table.name == "nat") =>
        {
            Some((
                format!("The SYN matched {}, ahead of the Service's rules.", rule.name()),
                restore_jump("Put kube-proxy's rules first, or remove that rule."),
            ))
        }
        _ => (!is_judged).then(|| (UNCHANGED.into(), restart)),
    }
}

pub fn restore_service_jump(summary: &str, program: &str, nat: &ChainId) -> Fix {
    let jump = "-m comment --comment 'kubernetes service portals' -j KUBE-SERVICES";
    allow::insert_iptables(Fix::new(summary), program, nat, jump)
        .lasting("kube-proxy writes this jump itself when it starts, so it also survives a reboot.")
}
