use std::time::Duration;

use model::{facts::cluster::Source, text};

use super::*;
use crate::diagnose::{as_designed, ipvs, words};

/// A new endpoint can reach kube-proxy before it reaches kptrace.
const API_LAG: Duration = Duration::from_millis(250);
/// kube-proxy syncs about once a second, so a working connection to an endpoint that has only just
/// gone is no fault.
const SYNC_LAG: Duration = Duration::from_secs(2);

pub const FINDERS: &[Finder] = &[Finder::misdirects(Stage::Translation, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let target = case.known_dnat()?;
    let intent = case.intent.as_ref().filter(|intent| intent.wants_translation())?;
    if intent.port.is_some() && intent.has_endpoint(target) != Some(false) {
        return None;
    }
    let lookup = case.facts.services(case.destination()).known().filter(|lookup| lookup.source != Source::Rules)?;
    // A file may be old, or hold only some namespaces, so it cannot fault a connection that worked.
    if case.may_have_worked() && !lookup.is_live {
        return None;
    }
    let is_kube_proxys = match &case.translation {
        Some(rule) => rule.is_kube_proxys(),
        None if ipvs::balancer(case).is_some() => ipvs::balancing(case).is_some(),
        None => *case.facts.proxy_targets(target).known()?,
    };
    if !is_kube_proxys {
        return None;
    }
    let lookup = case.facts.after(API_LAG).services(case.destination()).known()?;
    let port = lookup.matches.iter().find(|port| port.name == intent.service.name);
    let changed_at = port.map_or(lookup.deleted_at, |port| port.changed_at);
    let is_recent = changed_at.is_some_and(|changed| case.attempt.started().since(changed) < SYNC_LAG);
    let is_endpoint = port.is_some_and(|port| port.is_or_was_usable(target, case.attempt.started()));
    let is_frozen = || case.facts.kube_proxy(()).known().is_some_and(|health| health.is_stopped);
    if is_endpoint || is_recent && case.may_have_worked() && !is_frozen() {
        return None;
    }
    let is_in_time = as_designed::is_sync_pending(case, port, lookup.deleted_at);
    if is_in_time && (case.may_have_worked() || case.is_predicted()) {
        return None;
    }
    let name = &intent.service.name;
    let (what, evidence) = match port {
        Some(port) => (
            format!("is no longer a ready endpoint of {name}"),
            format!(
                "The Service's ready endpoints are now: {}.",
                text::list(port.usable_endpoints().map(|endpoint| endpoint.address))
            ),
        ),
        None => (
            format!("served {name}, a Service that no longer has this port"),
            format!("No Service has {} now.", case.destination()),
        ),
    };
    let means = if ipvs::balancer(case).is_some() { "IPVS servers" } else { "rules" };
    let summary = format!(
        "kube-proxy's {means} on this node are out of date: they sent the {request} to {target}, which {what}."
    );
    let lag = match as_designed::allowed_delay(case) {
        Some(delay) if is_in_time => Some(format!("That had only just changed, and {delay}.")),
        _ if is_recent => {
            Some(format!("That changed within two seconds of the {request}, so kube-proxy may only have been late."))
        }
        _ => case.is_predicted().then(|| "If the Service has only just changed, kube-proxy may only be late.".into()),
    };
    let fix = Fix::new(match is_in_time {
        true => "kube-proxy is in time, so the pod stopped too soon. Keep its server up for that long after it leaves the Service, as with a preStop delay.".into(),
        false => format!(
            "{}, and read its log for why it stopped syncing, such as a lost API server or a failing iptables-restore.",
            words::restart(case)
        ),
    });
    let cause = Cause::new(CauseCode::StaleRule, Certainty::observed_if(lookup.is_live), summary);
    Some(cause.because(evidence).also(lag).also(words::kube_proxy_evidence(case)).fix(fix))
}
