//! `rules-missing`, and `port-taken` when a process of the node gets the SYN instead.

use model::{
    facts::{
        cluster::{Role, Source},
        rules::{Action, Backend, ChainId, TableId, Treatment},
    },
    text,
};

use rules::owner::kube_proxy::{self, NatChain};

use super::*;
use crate::diagnose::{allow, intent::Intent, ipvs, words};

const FIND_THE_PROXY: &str = "If this cluster uses kube-proxy, find why it does not run on this node: \
                              kubectl -n kube-system get pods -o wide. If another program serves its Services, ask that one.";

const UNCHANGED: &str =
    "The Service has an entry in kube-proxy's rules, yet the packet passed the nat chains unchanged.";

const OLD_ENTRY: &str = "Without seeing inside netfilter's hooks, kptrace cannot rule out that the packet met an older \
                         conntrack entry, for which the nat chains do not run.";

const ONLY_RESERVES: &str =
    "kube-proxy holds that socket only to reserve the port and never accepts, so clients connect and then hang.";
const TRY_ANOTHER_PORT: &str = "First connect from another source port: if that works, the rules are fine and an old conntrack entry was to blame.";

pub const FINDERS: &[Finder] = &[Finder::misdirects(Stage::Translation, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let intent = case.untranslated()?;
    if is_served_without_rules(case, intent) {
        return None;
    }
    let (evidence, fix) = what_is_missing(case, intent)?;
    let (name, destination) = (&intent.service.name, case.destination());
    let nothing = if ipvs::balancing(case).is_some() { "nothing" } else { "no rule" };
    let changed = intent
        .port
        .and_then(|port| port.changed_at)
        .filter(|changed| case.attempt.started().since(*changed).as_secs() < 2);
    // Without hooks, an old conntrack entry cannot be told from rules that are there and do not match.
    let may_be_old_entry = !case.sees_hooks() && evidence == UNCHANGED;
    let is_current = intent.service.source != Source::File && changed.is_none() && !may_be_old_entry;
    let recent = changed.map(|_| {
        format!("The Service changed within two seconds of the {request}, so kube-proxy may only have been late.")
    });
    // Rules that could not be read may be all there, and not meant for this SYN.
    let has_read_rules = case.facts.proxy(destination).known().is_some() || ipvs::balancing(case).is_some();
    let certainty = Certainty::observed_if(is_current && has_read_rules);
    let cause = match case.taker().filter(|_| case.is_taken_on_node()) {
        Some(socket) => {
            let (owner, port) = (case.owner_name(socket), destination.port);
            let is_reserving = case.facts.owner(socket).known().is_some_and(|owner| owner.process == "kube-proxy");
            let summary = format!(
                "No rule translated this {request} for {name}, so {owner}, which listens on port {port}, got it instead."
            );
            Cause::new(CauseCode::PortTaken, certainty, summary).also(is_reserving.then(|| ONLY_RESERVES.into()))
        }
        None => {
            let destination = text::capitalized(&words::address(destination));
            let summary =
                format!("{destination} belongs to {name}, but {nothing} on this node translated the {request}.");
            Cause::new(CauseCode::RulesMissing, certainty, summary)
        }
    };
    let cause = cause.because(evidence).also(recent).also(words::kube_proxy_evidence(case));
    Some(match may_be_old_entry {
        true => {
            cause.also(Some(OLD_ENTRY.into())).fix(Fix::new(format!("{TRY_ANOTHER_PORT} {}", restart(case).summary)))
        }
        false if is_flushed(case) => words::blame_firewalld(case, cause.fix(fix)),
        false => cause.fix(fix),
    })
}

fn restart(case: &Case) -> Fix {
    Fix::new(format!("{}, read its log if the rules stay away, and find what removed them.", words::restart(case)))
}

/// Whether kube-proxy writes to iptables, and its rules there are gone or cut off from the hook.
fn is_flushed(case: &Case) -> bool {
    let mode = case.facts.kube_proxy(()).known().and_then(|health| health.mode.as_deref());
    match case.facts.proxy(case.destination()).known() {
        Some(Some(rules)) => rules.backend != Backend::Nftables && !rules.hooked.contains(&case.nat_hook()),
        Some(None) => mode.or(case.start.setup.proxy_mode.as_deref()) != Some("nftables"),
        None => false,
    }
}

/// Whether the Service can work although netfilter translates nothing.
fn is_served_without_rules(case: &Case, intent: &Intent) -> bool {
    let is_other_proxy = intent.proxy_name().is_some() || case.other_proxy().is_some();
    is_other_proxy && case.entry().is_none()
        || ranking::has_reached_right_server(case)
        || intent.endpoint(case.destination()).is_some()
}

fn what_is_missing(case: &Case, intent: &Intent) -> Option<(String, Fix)> {
    let request = case.names().request;
    let (hook, name) = (case.nat_hook(), &intent.service.name);
    let is_judged = case.netfilter_drop().is_some();
    let restart = restart(case);
    if case.links().is_some_and(model::facts::ipvs::is_proxy_mode) && case.entry().is_none() {
        let evidence =
            format!("kube-proxy is in IPVS mode, and IPVS has no virtual service for {}.", case.destination());
        return ipvs::balancing(case)?.service.is_none().then_some((evidence, restart));
    }
    let Some(rules) = case.facts.proxy(case.destination()).known() else {
        return (!is_judged).then(|| {
            (format!("The {request} passed the nat chains unchanged, and the rules could not be read."), restart)
        });
    };
    let Some(rules) = rules else {
        let is_absent = case
            .facts
            .kube_proxy(())
            .known()
            .is_some_and(|it| it.process.is_none() && it.status.is_none() && it.distribution.is_none());
        let fix = if is_absent { Fix::new(FIND_THE_PROXY) } else { restart };
        return Some((format!("This node has no {} rules of kube-proxy's at all.", case.family()), fix));
    };
    let Some(entry) = case.entry() else {
        return Some((format!("kube-proxy's {} rules have nothing for {name} on this port.", rules.backend), restart));
    };
    if entry.treatment != Treatment::Translate {
        return None;
    }
    let nat = TableId::new(rules.backend, case.family(), "nat").chain(hook.name());
    let restore_jump = |summary: &str| match rules.backend {
        Backend::Nftables => restart.clone(),
        _ => restore_service_jump(case, summary, &nat),
    };
    if !rules.hooked.contains(&hook) {
        let evidence =
            format!("The Service's rules exist, but nothing on the {hook} hook jumps to them ({}).", rules.backend);
        return Some((
            evidence,
            restore_jump(&match words::distribution(case) {
                None => {
                    "Restore the jump to kube-proxy's rules, or restart kube-proxy, and find what flushed the chain."
                        .into()
                }
                Some(_) => format!(
                    "{}, or restore the jump to kube-proxy's rules. Find what flushed the chain.",
                    words::restart(case)
                ),
            }),
        ));
    }
    if intent.role == Role::NodePort && rules.node_port_addresses.as_ref().is_some_and(Vec::is_empty) {
        return Some((
            "The Service's rules exist, but no rule leads to the NodePort rules on any address.".into(),
            restart,
        ));
    }
    let is_nat = |table: &TableId, base_chain: &str| (table.name.as_str(), base_chain) == ("nat", hook.name());
    match case.matched_rule(is_nat, |action| matches!(action, Action::Accept | Action::Return)) {
        Some(rule) if !kube_proxy::keeps(&rule.id.chain) && !case.has_met(NatChain::NodePorts) => Some((
            format!("The {request} matched {}, ahead of the Service's rules.", rule.name()),
            restore_jump("Put kube-proxy's rules first, or remove that rule."),
        )),
        _ => (!is_judged).then(|| (UNCHANGED.into(), restart)),
    }
}

fn restore_service_jump(case: &Case, summary: &str, nat: &ChainId) -> Fix {
    allow::insert_iptables(case, Fix::new(summary), nat, kube_proxy::SERVICES_JUMP)
        .lasting("kube-proxy writes this jump itself when it starts, so it also survives a reboot.")
}
