//! Turns the target of an iptables or ebtables rule into an action.

use super::{matches::value_and_mask, options::RuleOption};
use crate::rule::{Action, Choice, Expression, Field, Nat, Operator, Side, integer};

/// These change nothing that a decided match can see, and let the packet go on.
const HARMLESS: &str = "AUDIT CHECKSUM CLASSIFY CONNSECMARK CONTINUE DSCP ECN HL LOG NFLOG SECMARK TCPMSS \
                        TCPOPTSTRIP TEE TOS TRACE TTL ULOG";
const ALL_BITS: u128 = u32::MAX as u128;

/// `options` starts with the `-j` or `-g`, and is empty for a rule that only counts. A name that is no
/// known target is taken for a chain's.
pub fn parse(options: &[RuleOption]) -> Action {
    let Some((first, options)) = options.split_first() else { return Action::None };
    let value = |wanted: &[&str]| options.iter().find(|option| wanted.contains(&option.name)).map(|it| it.value);
    let local = |side, port| Action::Nat(Nat { side, ip: Choice::Local, port });
    let nat = |side, to: Option<&str>| Some(Action::Nat(Nat::parse(side, to?)));
    let action = match first.value {
        chain if ["-g", "--goto"].contains(&first.name) => Some(Action::Goto(chain.into())),
        "ACCEPT" => Some(Action::Accept),
        "DROP" => Some(Action::Drop),
        "RETURN" => Some(Action::Return),
        "REJECT" => Some(Action::Reject(value(&["--reject-with"]).map(Into::into))),
        "MARK" => options.first().and_then(|option| changed(Field::Mark, option)).map(Action::SetMark),
        "CONNMARK" => connmark(options),
        // No DNAT leads to port 0: an old `iptables-save` prints one so when it cannot read it.
        "DNAT" if value(&["--to-destination"]) == Some(":0") => {
            Some(Action::Nat(Nat { side: Side::Destination, ip: Choice::Unknown, port: Choice::Unknown }))
        }
        "DNAT" => nat(Side::Destination, value(&["--to-destination", "--to"])),
        "SNAT" => nat(Side::Source, value(&["--to-source", "--to"])),
        "REDIRECT" => {
            Some(local(Side::Destination, Choice::parse(value(&["--to-ports", "--to-port"]).unwrap_or_default())))
        }
        "MASQUERADE" => Some(local(Side::Source, Choice::Unknown)),
        "CT" if value(&["--notrack"]).is_none() => Some(Action::CtTemplate),
        "CT" | "NOTRACK" => Some(Action::NoTrack),
        "SET" => Some(Action::ChangeIpset),
        "NFQUEUE" | "QUEUE" | "TPROXY" | "SYNPROXY" => Some(Action::Divert),
        "NETMAP" | "HMARK" => None,
        name if HARMLESS.split_whitespace().any(|known| known == name) => Some(Action::None),
        chain => Some(Action::Jump(chain.into())),
    };
    action.unwrap_or(Action::Unknown)
}

/// `(field & !mask) ^ bits`, which is how the kernel makes every change to a mark.
fn replaced(field: Field, mask: u128, bits: impl Into<Expression>) -> Expression {
    Expression::from(field).with(Operator::And, !mask & ALL_BITS).with(Operator::Xor, bits)
}

fn changed(field: Field, option: &RuleOption) -> Option<Expression> {
    let (value, mask) = value_and_mask(option.value)?;
    Some(match option.name {
        "--set-xmark" => replaced(field, mask, value),
        "--set-mark" => replaced(field, mask | value, value),
        "--or-mark" => replaced(field, value, value),
        "--and-mark" => replaced(field, !value, 0),
        "--xor-mark" => replaced(field, 0, value),
        _ => return None,
    })
}

fn connmark(options: &[RuleOption]) -> Option<Action> {
    let (command, masks) = options.split_first()?;
    let (mut of_packet, mut of_connection) = (ALL_BITS, ALL_BITS);
    for option in masks {
        let mask = integer(option.value)?;
        match option.name {
            "--nfmask" => of_packet = mask,
            "--ctmask" => of_connection = mask,
            "--mask" => (of_packet, of_connection) = (mask, mask),
            _ => return None,
        }
    }
    let part = |field: Field, mask| Expression::from(field).with(Operator::And, mask);
    Some(match command.name {
        "--restore-mark" => Action::SetMark(replaced(Field::Mark, of_packet, part(Field::CtMark, of_connection))),
        "--save-mark" => Action::SetCtMark(replaced(Field::CtMark, of_connection, part(Field::Mark, of_packet))),
        _ => Action::SetCtMark(changed(Field::CtMark, command)?),
    })
}
