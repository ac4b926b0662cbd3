//! For recordings from before native nftables rules were evaluated. Their evaluations cover iptables alone, and
//! beside them stands a list of the native rules that could stop or change a packet.

use model::{
    event::Conntrack,
    facts::{
        evaluation::Hazard,
        rules::{Action, Backend, Treatment},
    },
    net::Hook,
    report::Direction,
};

use super::{
    case::Case,
    decision::Decision,
    hook_query,
    inference::{self, Suspect, Suspects},
};
use crate::attempt::PacketDrop;

/// The first edition of [`crate::QUESTIONS`] whose evaluations cover every backend.
const ONE_EVALUATOR: u32 = 2;

pub fn applies(case: &Case) -> bool {
    case.start.questions < ONE_EVALUATOR
}

pub fn is_in_nftables_mode(case: &Case) -> bool {
    applies(case) && case.start.setup.proxy_mode == Some(Backend::Nftables.to_string())
}

pub fn add_native_suspects<'a>(case: &Case<'a>, dropped: PacketDrop, suspects: &mut Suspects<'a>) {
    let (Some(kind), outer) = (hook_query::kind(&dropped.seen), dropped.seen.outermost()) else { return };
    let is_rejected = dropped.direction() == Direction::Request && case.transmission.reply_packet().is_some();
    let ports = dropped.before.iter().map(|before| before.outermost()).chain([outer]).map(|it| it.destination.port);
    let ports: Vec<u16> = ports.collect();
    for hook in inference::places(case, dropped) {
        let Some(hazards) = case.facts.hazards((outer.source.family(), hook)).known() else {
            suspects.gaps.push("a native nftables rule that could not be read".into());
            continue;
        };
        for Hazard { finding, action, .. } in
            hazards.iter().filter(|it| it.may_apply(kind.protocol(case.family()), &ports))
        {
            match action {
                Action::Drop if is_rejected => {}
                Action::Drop | Action::Reject => suspects.all.push(Suspect { finding, hook }),
                Action::Divert => {
                    suspects.gaps.push(format!("whatever {} hands it to", Decision::inferred(finding).name()))
                }
                _ => {}
            }
        }
    }
    suspects
        .gaps
        .extend(may_be_stopped_by_proxy(case, dropped).then(|| "a rule of kube-proxy's nftables table".into()));
}

/// Its table stops invalid packets, and SYNs to a Service that it does not translate.
fn may_be_stopped_by_proxy(case: &Case, dropped: PacketDrop) -> bool {
    if case.sees_hooks() && dropped.hook().is_none() || !is_in_nftables_mode(case) {
        return false;
    }
    let is_untranslated =
        case.transmission.dnat.is_none() && dropped.seen.tunnel.is_none() && dropped.direction() == Direction::Request;
    dropped.seen.conntrack == Conntrack::None && dropped.hook().is_none_or(|hook| hook == Hook::Forward)
        || is_untranslated
            && case.facts.proxy(case.destination()).known().is_none_or(|rules| {
                let mut entries = rules.iter().flat_map(|rules| &rules.entries);
                entries.any(|entry| entry.ip.is_some() || entry.treatment != Treatment::Translate)
            })
}

/// Whether a native rule that the evaluation leaves out may have had a say in the SYN's translation.
pub fn may_be_translated_natively(case: &Case) -> bool {
    let has_a_say = |hazard: &Hazard| {
        matches!(hazard.action, Action::Dnat(_) | Action::Divert | Action::NoTrack)
            && hazard.may_apply(model::net::Protocol::Tcp as u8, &[case.destination().port])
    };
    let hazards = || case.facts.for_detail().hazards((case.family(), Some(case.nat_hook()))).known();
    applies(case) && hazards().is_none_or(|hazards| hazards.iter().any(has_a_say))
}
