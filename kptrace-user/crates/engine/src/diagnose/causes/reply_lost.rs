use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::BeyondNode, find)];

fn find(case: &Case) -> Option<Cause> {
    if !case.is_answered() || !case.assessment.came_again {
        return None;
    }
    let client = case.client().ip;
    if case.attempt.reset_at.is_some_and(|reset| reset < case.attempt.latest().started) {
        return Some(rejected(case));
    }
    let way = case.transmission.reply.outputs().next().map(|device| format!(" by {}", device.name)).unwrap_or_default();
    let summary = format!(
        "The SYN-ACK left the right way{way}, yet the client sent its SYN again, so the reply was lost between this node and {client}."
    );
    let fix = Fix::new(format!(
        "Look beyond this node: a firewall on {client} or on the way that does not let replies from port {} in, or a NAT or anti-spoofing filter that drops them. On this node, only a stale neighbour entry for the next hop could do it.",
        case.destination().port
    ));
    let is_whole = !case.assessment.may_lack_step;
    let cause = Cause::new(CauseCode::ReplyLost, Certainty::observed_if(is_whole), summary).on_reply();
    let cause = cause.because("The same SYN came again after its SYN-ACK had left.").because(match is_whole {
        true => "Nothing on this node dropped the reply.",
        false => "No drop of the reply was seen, but the kernel skipped a run of a probe at that time.",
    });
    Some(cause.fix(fix))
}

fn rejected(case: &Case) -> Cause {
    let (client, own) = (case.client().ip, case.destination());
    let summary = format!(
        "{client} answered the SYN-ACK with a reset, and sent its SYN again. Most likely it called another address than {own}, and so did not know the reply."
    );
    let fix = Fix::new(format!(
        "Look for a load balancer or a NAT that changes only the destination to {own}. Have it change the source too, or route replies through it."
    ));
    let cause = Cause::new(CauseCode::ReplyRejected, Certainty::Inferred, summary).on_reply();
    cause.because("A client that only probes the port does not send the same SYN again.").fix(fix)
}
