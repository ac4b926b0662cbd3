//! `conntrack-invalid` and `conntrack-lost`: a segment that did not get its connection's translation.

use model::{
    event::Conntrack,
    incident::{Incident, Kind},
    net::Hook,
    report::{Cause, CauseCode, Certainty, Direction, Fix},
};

use super::Late;
use crate::{
    diagnose::{ipvs, words},
    history::Trouble,
};

const BE_LIBERAL: &str = "net/netfilter/nf_conntrack_tcp_be_liberal";
const TIMEOUT: &str = "net/netfilter/nf_conntrack_tcp_timeout_established";
/// The largest window without scaling. Nothing closer than this is far outside one.
const WINDOW: i32 = 65_535;

pub(super) fn find(late: &Late) -> Option<Cause> {
    // An application's own reset acknowledges, and one that answers a stray segment does not.
    let is_applications = matches!(late.trouble, Trouble::Reset(reset) if reset.segment.acknowledged.is_some());
    if is_applications || late.stall().is_some_and(|latest| latest.kind != Kind::Retransmission) {
        return None;
    }
    let segment = late.on_node().rfind(|it| it.tunnel.is_none() && has_missed_its_entry(late, it))?;
    let is_first_after_gap =
        late.on_node().any(|it| it.kind == Kind::Gap && it.segment.sequence == segment.segment.sequence);
    let is_outside_window = segment.lead() > if is_first_after_gap { WINDOW } else { 1 << 26 }
        || segment.lead() < -i32::from(segment.segment.length.max(1)) && segment.connection.sequence.is_some();
    match (segment.conntrack == Conntrack::None && is_outside_window && !segment.is_first_of_connection(), late.trouble)
    {
        (true, Trouble::Reset(reset)) => Some(invalid(late, segment, reset)),
        (true, _) => None,
        (false, _) => Some(lost(late, segment)),
    }
}

fn has_missed_its_entry(late: &Late, incident: &Incident) -> bool {
    let case = &late.case;
    // A connection that is only met now has no translation that the probes could know of.
    let is_for_service = || {
        case.transmission.dnat.is_some()
            || incident.connection.sequence.is_none() && case.intent.as_ref().is_some_and(|it| it.wants_translation())
    };
    match incident.kind {
        Kind::NewEntry | Kind::Untranslated => is_for_service(),
        Kind::Drop if late.dropped.is_some_and(|it| std::ptr::eq(it, incident)) => match case.netfilter_drop() {
            // One INVALID segment that a rule drops does no harm.
            Some(_) if matches!(late.trouble, Trouble::Stray(_)) => false,
            // The raw table comes before conntrack.
            Some(dropped) => {
                matches!(incident.conntrack, Conntrack::None | Conntrack::New)
                    && dropped.known_hook().is_some_and(|hook| !matches!(hook, Hook::Prerouting | Hook::Output))
                    && is_for_service()
            }
            // The node's own TCP got what the node should have passed on.
            None => late.stall().is_none() && is_for_service() && !is_served_on_node(late),
        },
        _ => false,
    }
}

fn is_served_on_node(late: &Late) -> bool {
    let case = &late.case;
    let is_for_client = late.dropped.is_some_and(|it| it.direction == Direction::Reply);
    match case.transmission.dnat {
        _ if is_for_client => case.is_local(case.client().ip) != Some(false),
        Some(target) => case.is_local(target.ip) != Some(false),
        None => case.listener(case.start.namespace, case.destination()).is_some(),
    }
}

fn invalid(late: &Late, segment: &Incident, reset: &Incident) -> Cause {
    let (sender, _) = late.ends(segment.direction);
    let who = if reset.is_locally_made() { "this node's own TCP" } else { "its receiver" };
    let summary = format!(
        "A segment from {sender} lay outside the window, so conntrack called it INVALID and did not translate it. It then fitted no \
         connection of {who}, which reset the connection."
    );
    let side = if segment.lead() > 0 { "ahead of" } else { "behind" };
    let fix = Fix::new(
        "Have conntrack translate such segments too, which kube-proxy's --conntrack-tcp-be-liberal also does. Or drop INVALID packets \
         in INPUT and FORWARD.",
    );
    let fix = match late.case.facts.for_detail().sysctl(BE_LIBERAL.into()).known() {
        Some(Some(0)) => fix.sysctl(BE_LIBERAL, 1, 0),
        _ => fix,
    };
    let cause = Cause::new(CauseCode::ConntrackInvalid, Certainty::Observed, summary).because(format!(
        "It was {} bytes {side} the acknowledged data, and had no conntrack entry.",
        segment.lead().unsigned_abs()
    ));
    cause.at((segment.direction, None)).fix(fix)
}

fn lost(late: &Late, segment: &Incident) -> Cause {
    let (case, (sender, _)) = (&late.case, late.ends(segment.direction));
    // IPVS has a table of its own, and conntrack may still have its entry.
    let is_ipvs = ipvs::balancing(&case.for_detail()).is_some() && ipvs::virtual_service(&case.for_detail()).is_some();
    let (table, end) =
        (if is_ipvs { "IPVS" } else { "Conntrack" }, if late.stall().is_some() { "hangs" } else { "was reset" });
    let fate = match segment.kind {
        Kind::NewEntry => "was translated anew, to a tuple that the other end does not know",
        Kind::Untranslated => "left untranslated",
        _ if case.netfilter_drop().is_some() => "was not translated, and a rule drops it",
        _ => "was not translated, and reached this node's own TCP",
    };
    let summary = format!(
        "{table} no longer has this connection's entry. A segment from {sender} {fate}, so the connection {end}."
    );
    let timeout = match case.facts.for_detail().sysctl(TIMEOUT.into()).known() {
        _ if is_ipvs => "IPVS's TCP timeout, which is 900 s unless `ipvsadm -L --timeout` says otherwise".into(),
        Some(Some(seconds)) => format!("nf_conntrack_tcp_timeout_established, which is {seconds} s"),
        _ => "nf_conntrack_tcp_timeout_established".into(),
    };
    let fix = Fix::new(format!(
        "If the connection was idle, have it send keepalives more often than {timeout}, or raise that. Otherwise find what deletes \
         entries, such as conntrack -F or a firewall's reload."
    ));
    // INVALID has other reasons too, and a connection that is only met now may never have had an entry here.
    let is_sure = segment.connection.sequence.is_some() && (segment.conntrack == Conntrack::New || is_ipvs);
    let evidence = match segment.conntrack {
        Conntrack::New => "Conntrack made a new entry for that segment, as it does only when it has none.",
        Conntrack::None => "That segment was in sequence, and had no conntrack entry.",
        _ => "That segment was handed to the node's own TCP, which has no socket for it.",
    };
    let hook = case.netfilter_drop().and_then(|dropped| dropped.known_hook());
    let cause = Cause::new(CauseCode::ConntrackLost, Certainty::observed_if(is_sure), summary).because(evidence);
    let guess = "Why the entry went was not seen. Most likely it timed out while the connection was idle.";
    cause.because(guess).also(words::verdict_evidence(case)).at((segment.direction, hook)).fix(fix)
}
