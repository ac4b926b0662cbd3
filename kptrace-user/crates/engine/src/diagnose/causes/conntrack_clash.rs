//! Two datagrams make conntrack entries at the same moment, and the kernel cannot keep both.

use model::net::Protocol;

use super::*;

/// It ends in the same drop as `snat-exhausted`, and has more evidence.
pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Conntrack, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = snat_exhausted::at_confirmation(case).filter(|_| case.protocol() == Protocol::Udp)?;
    let (evidence, advice) = match (case.transmission.snat, case.assessment.rival) {
        (Some(source), Some(rival)) if rival.left_at >= case.transmission.started => (
            format!(
                "The datagram from {} was on its way at the same moment, and left first as {source}. Neither entry was in the \
                 table yet when the other chose its port.",
                rival.client
            ),
            "Add --random-fully to the SNAT rule, so that two sockets seldom get one port.",
        ),
        // Without SNAT no port can run out.
        (None, _) if case.sees_hooks() => (
            "Its source was not translated, so the other entry is for the same socket, as when a resolver asks for A and AAAA at once."
                .into(),
            "Have the resolver ask one question at a time (options single-request-reopen). Linux 5.6 and later resolve most such clashes.",
        ),
        _ => return None,
    };
    let delay = if case.is_dns() { " A resolver then waits five seconds before it asks again." } else { "" };
    let summary = format!(
        "Every chain accepted the datagram for {}, but its conntrack entry clashed with another that was made at the same moment, \
         so the kernel dropped it.{delay}",
        case.target_name()
    );
    let cache = if case.is_dns() { " A node-local DNS cache avoids conntrack altogether." } else { "" };
    let fix = Fix::new(format!("{advice}{cache} conntrack -S counts these drops as insert_failed."));
    let is_sure = case.suspects.names().is_empty() && case.sees_hooks();
    Some(
        Cause::new(CauseCode::ConntrackClash, Certainty::observed_if(is_sure), summary)
            .at(dropped)
            .because(evidence)
            .fix(fix),
    )
}
