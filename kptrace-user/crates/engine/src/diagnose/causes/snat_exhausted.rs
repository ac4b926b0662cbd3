use model::{
    event::{Conntrack, Place},
    net::{Hook, Protocol},
};

use super::*;

/// Conntrack confirms an entry after every chain, and drops the packet if its tuple is taken.
pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Netfilter, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let (dropped, source) = (at_confirmation(case)?, case.transmission.snat?);
    let summary = format!(
        "Every chain accepted the {request}, but the source port that SNAT gave it on {} was taken towards {}, so conntrack dropped it.",
        source.ip,
        case.target_name()
    );
    let fix = Fix::new(format!(
        "If it fails only now and then, two {request}s raced for one port: add --random-fully to the SNAT rule. If it keeps \
         failing, no port is free: give the rule more ports or addresses. conntrack -S counts these drops as insert_failed."
    ));
    // A bridge's or a device's chains come later still.
    let is_sure = case.sees_hooks() && case.suspects.names().is_empty();
    // A datagram may as well have clashed with one that is not selected.
    let rival =
        case.assessment.rival.map(|rival| format!("{} already had that port when this one came.", rival.client));
    let is_sure = is_sure && (rival.is_some() || case.protocol() == Protocol::Tcp);
    let cause = Cause::new(CauseCode::SnatExhausted, Certainty::observed_if(is_sure), summary).at(dropped);
    Some(
        cause
            .because(format!(
                "The {request} left POSTROUTING as {source}, and was dropped as its conntrack entry was to be confirmed."
            ))
            .also(rival).fix(fix),
    )
}

/// The drop of a request after the last chain, where conntrack puts its new entry into the table.
pub fn at_confirmation<'a>(case: &Case<'a>) -> Option<PacketDrop<'a>> {
    let is_past_reader = case.sees_hooks() || case.assessment.rival.is_some();
    let after_queue = || case.packet_drop().filter(|dropped| is_past_reader && case.is_dropped_after_queue(*dropped));
    let dropped =
        case.netfilter_drop().or_else(after_queue).filter(|dropped| dropped.is_on_node() && case.verdict.is_none())?;
    // Without hooks: no rule fits the drop. A source that is translated shows that the last of the chains has run.
    let before = match case.sees_hooks() {
        true => dropped.before.filter(|before| before.place == Place::Passed(Hook::Postrouting)),
        false => Some(dropped.seen.event).filter(|_| case.suspects.names().is_empty() && !case.suspects.is_blind),
    }?;
    (before.conntrack == Conntrack::New && before.tunnel.is_none() && dropped.direction() == Direction::Request)
        .then_some(dropped)
}
