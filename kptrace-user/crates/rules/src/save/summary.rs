//! Reduces a rule's text to the parts that say what it is for.

use std::net::SocketAddr;

use model::facts::rules::{Action, Rule};

use super::{
    Extent, Table,
    options::{network, options, port_range, protocol, unquote},
};

/// Targets that never lead to a chain, for text that does not declare its chains.
const EXTENSIONS: [&str; 12] =
    ["AUDIT", "CHECKSUM", "CONNMARK", "CT", "LOG", "MARK", "NETMAP", "NFLOG", "NFQUEUE", "SET", "TCPMSS", "TRACE"];

/// `table` tells a jump to a chain from a target.
pub fn summarize(text: &str, table: &Table) -> Rule {
    let mut rule = Rule::default();
    for option in options(text) {
        let value = option.value;
        match option.name {
            "-d" | "--destination" if option.is_negated => rule.excluded_destination = network(value),
            _ if option.is_negated => {}
            "--comment" if rule.comment.is_none() => rule.comment = Some(unquote(value).into_owned()),
            "-p" | "--protocol" => rule.protocol = protocol(value).filter(|number| *number != 0),
            "-d" | "--destination" => rule.destination = network(value),
            "--dport" | "--dports" | "--destination-port" | "--destination-ports" | "--ports" => {
                rule.ports.extend(value.split(',').filter_map(port_range));
            }
            "-j" | "--jump" | "-g" | "--goto" => {
                rule.action = match action(value) {
                    _ if table.chain(value).is_some() => Action::Jump(value.into()),
                    Action::Jump(_) if table.extent != Extent::Excerpt => Action::Other,
                    action => action,
                };
            }
            "--to-destination" if rule.action == Action::Dnat(None) => rule.action = dnat(value),
            "--notrack" => rule.action = Action::NoTrack,
            _ => {}
        }
    }
    rule
}

/// Takes an unknown target for a chain.
pub(super) fn action(target: &str) -> Action {
    match target {
        "ACCEPT" => Action::Accept,
        "DROP" => Action::Drop,
        "REJECT" => Action::Reject,
        "RETURN" => Action::Return,
        "DNAT" | "REDIRECT" => Action::Dnat(None),
        "SNAT" | "MASQUERADE" => Action::Snat,
        "NOTRACK" => Action::NoTrack,
        _ if EXTENSIONS.contains(&target) => Action::Other,
        _ => Action::Jump(target.into()),
    }
}

pub(super) fn dnat(to: &str) -> Action {
    Action::Dnat(to.parse::<SocketAddr>().ok().map(Into::into))
}
