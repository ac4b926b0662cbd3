//! Failures that a healthy cluster has every day. Each gets a note in place of its cause, whose fix would do harm or nothing.

use std::time::Duration;

use model::{
    facts::cluster::{Role, ServicePort},
    net::Protocol,
    report::{Cause, CauseCode, Note, NoteCode},
    time::Moment,
};

use super::{case::Case, ipvs, ranking::Diagnosis};

/// A change can reach kptrace this much before it reaches kube-proxy, whose metrics then do not show it yet.
const WATCH_LAG: Duration = Duration::from_millis(500);

/// Takes the cause out of the diagnosis if the cluster works as designed, and says so.
pub fn excuse(case: &Case, diagnosis: &mut Diagnosis) -> Option<Note> {
    if case.protocol() == Protocol::Tcp
        && let Some(note) = kubelet_probe(case, diagnosis)
    {
        return Some(note);
    }
    let note = pending_sync(case, diagnosis.cause.as_ref()?)?;
    diagnosis.cause = None;
    Some(note)
}

/// Whether kube-proxy may still have had the Service's last change to apply when the SYN came, without being late.
/// `port` is `None` for a Service that was deleted.
pub fn is_sync_pending(case: &Case, port: Option<&ServicePort>, deleted_at: Option<Moment>) -> bool {
    let (seen, started) = (port.map_or(deleted_at, |port| port.changed_at), case.attempt.started());
    let Some(changed_at) = seen.or(port.and_then(|port| port.written_at)) else { return false };
    case.facts.kube_proxy(()).known().is_some_and(|health| {
        health.may_be_in_time(changed_at, started)
            || health.is_working() && seen.is_some_and(|seen| started.since(seen) < WATCH_LAG)
    })
}

/// "kube-proxy may take 11 s to apply a change".
pub fn allowed_delay(case: &Case) -> Option<String> {
    let seconds = case.facts.kube_proxy(()).known()?.allowed_delay().as_secs();
    Some(format!("kube-proxy may take {seconds} s to apply a change"))
}

fn pending_sync(case: &Case, cause: &Cause) -> Option<Note> {
    let intent = case.intent.as_ref()?;
    let port = intent.port.filter(|port| port.changed_at.or(port.written_at).is_some())?;
    let would_sync_mend_it = match cause.code {
        // A sync of one Service does not bring back rules that were flushed.
        CauseCode::RulesMissing | CauseCode::PortTaken => {
            case.proxy().is_some_and(|proxy| proxy.hooked.contains(&case.nat_hook())) || ipvs::balancing(case).is_some()
        }
        // An endpoint that came only after the SYN is no sign that kube-proxy was behind.
        CauseCode::NoEndpoints => {
            port.usable_endpoints().next().is_some() && port.changed_at.is_none_or(|at| at <= case.attempt.started())
        }
        CauseCode::NoLocalEndpoints => port.usable_endpoints().any(|it| it.node.as_ref() == Some(case.node_name())),
        _ => false,
    };
    if !would_sync_mend_it || !is_sync_pending(case, Some(port), None) {
        return None;
    }
    let summary = format!(
        "{} had only just changed, and {}. Try again after that. Until then: {}",
        intent.service.name,
        allowed_delay(case)?,
        cause.summary
    );
    Some(Note { code: NoteCode::SyncPending, summary })
}

/// The kubelet connects from the node to its own pods' addresses. No packet says which process sent it.
fn kubelet_probe(case: &Case, diagnosis: &mut Diagnosis) -> Option<Note> {
    let intent = case.intent.as_ref().filter(|it| it.role == Role::Endpoint && case.transmission.is_client_local)?;
    let target = case.destination();
    let endpoint = intent.endpoint(target).filter(|it| it.node.as_ref() == Some(case.node_name()))?;
    let name = endpoint.pod.as_ref()?;
    let is_in_service = intent.port?.endpoint(target).is_some_and(|endpoint| endpoint.is_usable);
    let (what, is_in_service) = match case.facts.for_detail().pod(name.clone()).known() {
        Some(pod) if !pod.probed_ports.contains(&target.port) => return None,
        Some(pod) => ("is most likely", is_in_service && pod.is_ready && !pod.is_terminating),
        None if is_in_service => return None,
        None => ("may be", false),
    };
    let mut summary = format!("This {what} the kubelet's probe of the pod {name}, on port {}.", target.port);
    // A firewall that stops the probe keeps the pod from ever being ready.
    let is_firewall = case.netfilter_drop().is_some();
    if let Some(cause) = diagnosis.cause.take_if(|_| !is_in_service && !is_firewall) {
        summary += &format!(
            " The pod is not ready or is shutting down, so this is no failure of the Service ({}): {}",
            cause.code, cause.summary
        );
    }
    Some(Note { code: NoteCode::KubeletProbe, summary })
}
