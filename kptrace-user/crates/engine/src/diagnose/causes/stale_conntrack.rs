use model::facts::rules::Treatment;

use model::net::Protocol;

use super::*;
use crate::diagnose::as_designed;

pub const FINDERS: &[Finder] = &[Finder::misdirects(Stage::Conntrack, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let intent = case.intent.as_ref().filter(|intent| intent.wants_translation())?;
    if case.transmission.dnat.is_some_and(|target| intent.has_endpoint(target) != Some(false))
        || !case.has_met_old_entry()
    {
        return None;
    }
    // A busy client soon uses a port again, and a pod that has only just left the Service may well answer it.
    let is_services_pod = |target| {
        intent.port.is_some_and(|port| port.endpoint(target).is_some())
            || intent.endpoint(target).is_some() && as_designed::is_sync_pending(case, intent.port, None)
    };
    if case.may_have_worked() && case.transmission.dnat.is_some_and(is_services_pod) {
        return None;
    }
    let effect = match case.transmission.dnat {
        // Only if a new connection would fare better is the entry to blame.
        None if case.entry()?.treatment == Treatment::Translate && case.proxy()?.hooked.contains(&case.nat_hook()) => {
            "has no translation".into()
        }
        Some(target) if !*case.facts.proxy_targets(target).known()? => {
            format!("still leads to {target}, which is no longer an endpoint")
        }
        _ => return None,
    };
    let (client, destination) = (case.client(), case.destination());
    let summary = format!(
        "The {request} met an older conntrack entry for the same addresses and ports. That entry {effect}, so the rules of {} never ran.",
        intent.service.name
    );
    let delete = format!(
        "conntrack -D -p {} --orig-src {} --orig-dst {} --sport {} --dport {}",
        case.protocol(),
        client.ip,
        destination.ip,
        client.port,
        destination.port
    );
    let advice = match case.protocol() {
        Protocol::Udp => {
            "Delete the entry: each datagram renews it, so it lasts as long as the client keeps sending. A working kube-proxy \
             deletes such entries itself, so check its version and its log."
        }
        _ => "Delete the entry, or connect from another source port.",
    };
    let fix = Fix::new(advice)
        .command(delete, None)
        .lasting(&format!("Holds: the next {request} makes a new entry from the current rules."));
    let evidence = match case.sees_hooks() {
        true => {
            "The packet's conntrack entry was confirmed before it arrived, and nat chains run only for new entries."
                .into()
        }
        false => format!(
            "The nat chains would have treated the {request} otherwise, and they run only for new conntrack entries."
        ),
    };
    Some(
        Cause::new(CauseCode::StaleConntrack, Certainty::observed_if(case.sees_hooks()), summary)
            .because(evidence)
            .fix(fix),
    )
}
