//! What is true of a UDP flow that has no cause.

use model::{net::Protocol, report::Cause};

use crate::diagnose::case::Case;

pub fn dns_error(case: &Case) -> Option<String> {
    let code =
        case.transmission.reply.iter().find_map(|seen| seen.udp?.dns?.response).filter(|code| code.is_error())?;
    Some(format!(
        "{} answered {code}. That is the server's answer, and no fault of the network. {}",
        case.target_name(),
        code.advice()
    ))
}

pub fn one_way(case: &Case, cause: Option<&Cause>) -> Option<String> {
    (case.protocol() == Protocol::Udp && cause.is_none() && case.may_have_worked() && !case.is_answered()).then(|| {
        let end = if case.server().is_some() {
            "reached its server"
        } else {
            "left this node, and may still be lost beyond it"
        };
        format!("The datagram {end}. No reply is expected: this is not DNS, and replies are not the rule in this flow.")
    })
}

pub fn unfollowed_drops(case: &Case, cause: Option<&Cause>) -> Option<String> {
    (cause.is_none() && case.attempt.udp()?.drops > 0).then(|| {
        "The kernel has dropped some datagrams of this flow, between those that were followed. If that goes on, one of them \
         will be followed too.".into()
    })
}
