//! A UDP server that reads more slowly than its datagrams come.

use model::net::Protocol;

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Server, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.transmission.request.packet_drop().filter(|_| case.protocol() == Protocol::Udp)?;
    let (_, namespace) = case.server()?;
    let listener = || case.for_detail().listener(namespace, case.target());
    let is_observed = match dropped.reason() {
        "SOCKET_RCVBUFF" => true,
        // Older kernels give no reason, and drop in the same function for a filter or a bad checksum.
        "NOT_SPECIFIED" => {
            let function = case.facts.function(dropped.drop.location).known()?;
            (function.contains("udp") && function.contains("queue_rcv") && listener()?.queued > 0).then_some(false)?
        }
        _ => return None,
    };
    let owner = listener().map_or("its server".into(), |listener| case.owner_name(listener.socket));
    let summary = format!(
        "The datagram reached {}, but {owner} is not reading fast enough: its receive buffer is full, so UDP drops what comes.",
        case.target_name()
    );
    let fix = Fix::new(
        "Find why the server does not read: it may be stuck, or throttled by its CPU limit. If it only falls behind in bursts, \
         give its socket a larger buffer with SO_RCVBUF, which net.core.rmem_max limits.",
    );
    let cause = Cause::new(CauseCode::ReceiveBufferFull, Certainty::observed_if(is_observed), summary).at(dropped);
    let unread =
        listener().filter(|it| it.queued > 0).map(|it| format!("{} bytes of that buffer are in use.", it.queued));
    Some(cause.also(words::drop_evidence(case, dropped)).also(unread).fix(fix))
}
