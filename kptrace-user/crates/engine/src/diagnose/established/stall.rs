//! A server that stops taking a client's data: `receive-buffer-full`, `endpoint-gone` and `no-reply`.

use model::{
    incident::{Incident, Kind},
    report::{Cause, CauseCode, Certainty, Direction, Fix},
};

use super::Late;
use crate::history::STALL;

fn toward_server<'a>(late: &Late<'a>, kind: Kind) -> Option<&'a Incident> {
    late.stall().filter(|latest| latest.kind == kind && latest.data_direction() == Direction::Request)
}

/// A client that does not read may only have paused a download.
pub(super) fn receive_buffer_full(late: &Late) -> Option<Cause> {
    toward_server(late, Kind::ZeroWindow)?;
    let summary = format!(
        "{} is not reading from this connection. Its receive buffer is full, and its window has stayed closed for {} s.",
        late.case.target_name(),
        STALL.as_secs()
    );
    let fix = Fix::new(
        "Find why the server does not read: it may be stuck, waiting for something else, or throttled by its CPU limit.",
    );
    let evidence = "Its kernel answers each of the client's probes with a window of 0, so the network works.";
    Some(Cause::new(CauseCode::ReceiveBufferFull, Certainty::Observed, summary).because(evidence).fix(fix))
}

pub(super) fn endpoint_gone(late: &Late) -> Option<Cause> {
    toward_server(late, Kind::Retransmission)?;
    let (case, intent) = (&late.case, late.case.intent.as_ref()?);
    let port = intent.port.filter(|port| port.endpoints.is_some())?;
    (case.transmission.dnat.is_some() || !intent.wants_translation()).then_some(())?;
    let state = match port.endpoint(case.target()) {
        None => "has left",
        Some(endpoint) if endpoint.is_terminating => "is leaving",
        Some(endpoint) if !endpoint.is_usable => "is no longer ready in",
        Some(_) => return None,
    };
    let summary = format!(
        "{} {state} {}, and has stopped answering. This connection still leads there, so the client hangs until it times out.",
        case.target_name(),
        intent.service.name
    );
    let fix = Fix::new(
        "Have the server close its connections when it is told to stop, within its grace period. Give the client a timeout or \
         keepalives, so that it connects again.",
    );
    let evidence = "kube-proxy changes only where new connections go. The client's data has been sent again and again, and nothing came back.";
    Some(Cause::new(CauseCode::EndpointGone, Certainty::Observed, summary).because(evidence).fix(fix))
}

pub(super) fn no_reply(late: &Late) -> Option<Cause> {
    let (stalled, case) = (toward_server(late, Kind::Retransmission)?, &late.case);
    let device = late.departure().and_then(|it| it.device.as_ref());
    let way = device.map_or("reaches this node".into(), |device| format!("leaves this node by {}", device.name));
    let summary = format!(
        "The client's data for {} {way}, and has not been acknowledged for {} s.",
        case.target_name(),
        STALL.as_secs()
    );
    let evidence = format!(
        "A packet of {} bytes was sent again and again. No drop of it was seen on this node.",
        stalled.segment.size
    );
    let fix = match case.far_node() {
        node if node == *case.node_name() || case.is_local(case.target().ip) == Some(true) => {
            Fix::new("The server is on this node. Check that it still runs with this address.")
        }
        node => Fix::new(format!("Run this on {node}. If it sees nothing, look at the network between the two."))
            .command(case.watch_command(), None),
    };
    Some(Cause::new(CauseCode::NoReply, Certainty::observed_if(device.is_some()), summary).because(evidence).fix(fix))
}
